"""A directory of chat templates, and an assistant turn as each of them renders it.

`GPUPLAN_TEST_TEMPLATES` selects another directory, such as one of published templates.
"""

import json
import os
import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from gpuplan.text.chat_format import ChatFormat, Conversation
from gpuplan.text.output.sections import Section
from tests.support.stub_models import load_stub_model, make_user_messages

BUNDLED_DIRECTORY = Path(__file__).with_name("templates")
TEMPLATE_PATHS = sorted(Path(os.environ.get("GPUPLAN_TEST_TEMPLATES", BUNDLED_DIRECTORY)).glob("*.jinja"))
TOOL_TEMPLATE_PATHS = [path for path in TEMPLATE_PATHS if "tool_calls" in path.read_text("utf-8")]
SPECIAL_TOKEN_PATTERN = r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>"
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "version": {"$ref": "#/$defs/version"},
        "old": {"type": "string"},
        "note": {"type": ["null", "string"]},
        "force": {"type": "boolean"},
        "rows": {"type": "array", "items": {"type": ["number", "string", "object"]}},
    },
    "required": ["text"],
    "$defs": {"version": {"type": "string"}},
}
FUNCTIONS = [{"name": "edit", "description": "", "parameters": PARAMETERS}, {"name": "edit_all", "description": ""}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ARGUMENTS = {
    "text": " f('a', b='é')\n\t\"}]\\n</tool_call></parameter>\\\n",
    "version": "3.10",
    "old": "",
    "note": None,
    "force": True,
    "rows": [-1.5, "it's ]", {"k": [None]}],
}
QUESTION = make_user_messages("Go")
THINKING = {"enable_thinking": True}


class Turn(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: list = []  # noqa: RUF012 (pairs of a name and arguments)


def load_template_model(directory, template, context=8192):
    """Return a stub model with `template`, a path or a bundled name. Its tags are special tokens."""
    source = (template if isinstance(template, Path) else BUNDLED_DIRECTORY / f"{template}.jinja").read_text("utf-8")
    special_tokens = ("<s>", *sorted(set(re.findall(SPECIAL_TOKEN_PATTERN, source))), "</s>")
    return load_stub_model(directory, template=source, special_tokens=special_tokens, context=context)


def render_turn(chat_format: ChatFormat, arguments=ARGUMENTS):
    """Return a turn that uses every feature of the output syntax, and the text that the template renders for it."""
    tokenizer, syntax = chat_format.tokenizer, chat_format.syntax
    turn = Turn(
        "Use <tool_call>.\n\nYes." if re.search("think", tokenizer.chat_template_source) else "",
        "A <tool it is." if syntax.calls.text_before else "",
        [("edit", arguments), ("edit_all", {})][: 1 + syntax.calls.parallel],
    )
    calls = [
        {"id": f"call_0000000{index}", "type": "function", "function": {"name": name, "arguments": values}}
        for index, (name, values) in enumerate(turn.calls)
    ]
    message = {"role": "assistant", "content": turn.text, "reasoning_content": turn.reasoning, "tool_calls": calls}
    results = [{"role": "tool", "content": "ok", "tool_call_id": call["id"]} for call in calls]
    prompt, history = (
        chat_format.encode_conversation(Conversation(messages, TOOLS, template_variables=THINKING))
        for messages in (QUESTION, [*QUESTION, message, *results])
    )
    names = {token_id: name.encode() for name, token_id in tokenizer.special_token_ids.items()}
    assert history.token_ids[: len(prompt.token_ids) - 1] == prompt.token_ids[:-1]
    later_ids = history.token_ids[len(prompt.token_ids) :]
    output_ids = takewhile(lambda token_id: token_id not in tokenizer.stop_token_ids, later_ids)
    text = b"".join(names.get(token_id) or tokenizer.get_token_bytes(token_id) for token_id in output_ids).decode()
    if turn.reasoning not in text:  # the template drops it from the history
        text, turn = (
            (turn.reasoning + text, turn)
            if prompt.section is Section.REASONING
            else (text, turn._replace(reasoning=""))
        )
    return turn._replace(text=turn.text * (turn.text in text)), text


def collect_turn(fragments):
    texts, calls = {"reasoning": "", "text": ""}, []
    for kind, text, _ in fragments:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            texts[kind] += text
    return Turn(**texts, calls=[(name, json.loads(arguments)) for name, arguments in calls])
