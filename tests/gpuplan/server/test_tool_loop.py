"""A turn that a chat template renders round-trips through every protocol, and stays in the prefix cache."""

from itertools import cycle, product

import pytest

from gpuplan.text.chat_format import ChatFormat, Conversation
from gpuplan.text.output.sections import Section
from specs.ir.batch_metadata import PAGE_SIZE
from tests.support.chat.chat_templates import (
    BUNDLED_DIRECTORY,
    QUESTION,
    THINKING,
    TOOL_TEMPLATE_PATHS,
    load_template_model,
    render_turn,
)
from tests.support.chat.protocol_clients import CONVERSATION_TYPES
from tests.support.chat.scripted_output import ScriptedOutput
from tests.support.stub_models import run_test_server

TRANSPORTS = list(product((True, False), CONVERSATION_TYPES))
# The syntax and the protocol are independent, so the bundled templates take the transports in turn.
CASES = [
    pytest.param(path, conversation_type, stream, id=f"{path.stem}-{conversation_type.__name__}-{stream}")
    for path, next_transport in zip(TOOL_TEMPLATE_PATHS, cycle(TRANSPORTS))
    for stream, conversation_type in ([next_transport] if path.parent == BUNDLED_DIRECTORY else TRANSPORTS)
]


@pytest.mark.slow(except_ids="gemma4|glm|qwen3-coder")
@pytest.mark.parametrize(("path", "conversation_type", "stream"), CASES)
def test_rendered_turn_round_trips_and_is_cached(tmp_path, monkeypatch, path, conversation_type, stream):
    model = load_template_model(tmp_path, path)
    chat_format, scripted_output = ChatFormat(model.tokenizer), ScriptedOutput(monkeypatch, model.tokenizer)
    turn, text = render_turn(chat_format)
    scripted_output.texts = [text, ""]
    with run_test_server(model, max_sequence_count=1) as client:
        conversation = conversation_type(client)
        assert conversation.request_turn(stream) == turn
        total_count = conversation.token_counts[1]
        conversation.add_results()
        conversation.request_turn(stream)
    first_prompt, second_prompt = scripted_output.prompts
    assert second_prompt.count("ok") - first_prompt.count("ok") >= len(turn.calls)
    section = chat_format.encode_conversation(Conversation(QUESTION, template_variables=THINKING)).section
    is_reasoning_dropped = section is Section.REASONING and "reasoning" not in model.tokenizer.chat_template_source
    assert second_prompt.startswith(first_prompt + text * (not is_reasoning_dropped))
    # The end token is sampled but never computed. Prompts that diverge share only whole pages.
    uncached_count = 1 + (len(model.tokenizer.encode_markup(text)) + PAGE_SIZE) * is_reasoning_dropped
    assert conversation.token_counts[0] >= total_count - uncached_count
