"""A conversation is rewritten only as far as its template requires, and no message is lost."""

import pytest

from gpuplan.text.chat_format import ChatFormat, Conversation
from tests.support.chat.chat_templates import TEMPLATE_PATHS, TOOL_TEMPLATE_PATHS, load_template_model

LISTING = "{% for message in messages %}{{ message.role }}={{ message.content }};{% endfor %}"
ONE_SYSTEM = "{{ raise_exception('') if messages[1:] | selectattr('role', 'eq', 'system') | list }}" + LISTING
ALTERNATING = (
    "{% for m in messages %}{{ raise_exception('') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    + LISTING
)
ROLES = {"s": "system", "u": "user", "a": "assistant"}


def make_conversation(role_letters):
    return [{"role": ROLES[letter], "content": f"#{index}"} for index, letter in enumerate(role_letters)]


@pytest.mark.parametrize(
    ("template", "role_letters", "expected"),
    [
        (LISTING, "ssuu", "system=#0;system=#1;user=#2;user=#3;"),
        (ONE_SYSTEM, "ssuu", "system=#0\n\n#1;user=#2;user=#3;"),
        (ONE_SYSTEM, "uasu", "user=#0;assistant=#1;user=#2;user=#3;"),
        (ALTERNATING, "ssuu", "user=#0\n\n#1\n\n#2\n\n#3;"),
        (ALTERNATING, "aau", "user=;assistant=#0\n\n#1;user=#2;"),
    ],
)
def test_merges_only_unsupported_roles(make_tokenizer, template, role_letters, expected):
    assert make_tokenizer(template).render_chat(make_conversation(role_letters)) == expected


@pytest.mark.parametrize("path", TEMPLATE_PATHS, ids=lambda path: path.stem)
def test_every_message_of_an_agent_history_is_rendered(tmp_path, path):
    tokenizer, messages, tools = load_template_model(tmp_path, path).tokenizer, make_conversation("ssuuaasu"), []
    if path in TOOL_TEMPLATE_PATHS:
        calls = [{"id": f"id_{n}", "function": {"name": "f", "arguments": {"a": f"#{n}<s>"}}} for n in (8, 9)]
        messages += [
            {"role": "assistant", "content": "Text", "reasoning_content": "Hm", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "id_9", "content": "#10"},
            {"role": "tool", "tool_call_id": "id_8", "content": "#11"},
            {"role": "user", "content": "#12"},
            {"role": "assistant", "content": "#13"},
            {"role": "user", "content": "#14"},
        ]
        tools = [{"type": "function", "function": {"name": "listed_tool", "parameters": {}}}]
    prompt = ChatFormat(tokenizer).encode_conversation(Conversation(messages, tools, "medium"))
    text = tokenizer.decode(prompt.token_ids)
    expected_texts = [f"#{index}" for index in range(15 if tools else 8)] + ["listed_tool", "#8<s>"] * len(tools)
    assert [expected for expected in expected_texts if expected not in text] == []


@pytest.mark.parametrize(
    ("template", "effort", "expected"),
    [
        ("{{ reasoning_effort }}", "medium", "medium"),
        (
            "{{ raise_exception('') if reasoning_effort not in ['low', 'high'] }}{{ reasoning_effort }}",
            "medium",
            "high",
        ),
        ("{{ reasoning_effort }}<|channel|>analysis<|message|>", "max", "high<|channel|>analysis<|message|>"),
        ("{{ enable_thinking }}", "low", "True"),
        ("{{ enable_thinking }}", "none", "False"),
        ("<think>\n\n", "none", "<think>\n</think>"),
        ("{# <think> #}a", "none", "a<think></think>"),
    ],
)
def test_reasoning_effort_becomes_the_nearest_supported_one(make_tokenizer, template, effort, expected):
    tokenizer = make_tokenizer(template)
    prompt = ChatFormat(tokenizer).encode_conversation(Conversation(make_conversation("u"), reasoning_effort=effort))
    assert tokenizer.decode(prompt.token_ids) == expected
