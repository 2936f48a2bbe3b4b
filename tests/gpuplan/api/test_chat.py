"""`gpuplan chat`, and replies that follow a schema."""

import io
import json
import signal
import sys

import jsonschema
import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from gpuplan import UserError
from gpuplan.api.chat import ChatSession
from gpuplan.engine.core import EngineCore
from specs.ir.sampling import SamplingParams
from tests.support.chat.chat_templates import load_template_model
from tests.support.chat.scripted_output import ScriptedOutput
from tests.support.stub_models import TOKEN_MIXERS, load_stub_model, make_user_messages, write_stub_model

SCHEMA = {"type": "array", "items": {"enum": ["é", 7, None]}, "minItems": 2, "maxItems": 3}


def generate_greedy_reply(model, *texts, max_tokens=6, system=()):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return "".join(model.generate([*system, *messages], max_tokens, temperature=0))


@pytest.fixture
def run_stub_command(run_cli, tmp_path):
    path, spec = write_stub_model(tmp_path)
    return lambda subcommand, *options: run_cli(
        subcommand, path, "--spec", spec, "--device", "numpy", "--temp", 0, *options
    )


@pytest.fixture
def run_interactive_chat(run_stub_command, monkeypatch):
    def run_chat_with_keystrokes(keystrokes, *options):
        monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
        with create_pipe_input() as pipe_input, create_app_session(pipe_input):
            pipe_input.send_text(keystrokes + "\x04")
            monkeypatch.setattr("prompt_toolkit.output.create_output", lambda **_: DummyOutput())
            return run_stub_command("chat", *options)

    return run_chat_with_keystrokes


@pytest.mark.parametrize("mixer", TOKEN_MIXERS)
def test_second_turn_prefills_only_the_new_text(tmp_path, mixer):
    reference_model, chat, text_chunks = (
        load_stub_model(tmp_path, mixer),
        ChatSession(load_stub_model(tmp_path, mixer), None, SamplingParams(0), 0, 6),
        [],
    )
    for text in ("ONE", "TWO"):
        chat.generate_reply(text, text_chunks.append, lambda: False)
    first_reply = generate_greedy_reply(reference_model, "ONE")
    assert "".join(text_chunks) == first_reply + generate_greedy_reply(reference_model, "ONE", first_reply, "TWO")
    assert (
        chat.engine.prefilled_token_count == len(reference_model.encode(chat.messages[:3])) - 5
    )  # the sixth token was sampled, but never computed


def test_each_stdin_line_is_one_turn(run_stub_command, tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffA\\\r\nB\r\n\r\nC\n/undo\nD\n/clear\né".encode()))
    )
    status, output, _ = run_stub_command("chat", "-n", 6, "--system", "S")
    model, system = load_stub_model(tmp_path), [{"role": "system", "content": "S"}]
    first_reply = generate_greedy_reply(model, "A\nB", system=system)
    later_replies = [
        generate_greedy_reply(model, *texts, system=system)
        for texts in (("A\nB", first_reply, "C"), ("A\nB", first_reply, "D"), ("é",))
    ]
    assert (status, output.splitlines()) == (0, [first_reply, *later_replies])


def test_terminal_applies_line_edits_and_sigint_cancels_only_the_reply(run_interactive_chat, tmp_path, monkeypatch):
    steps, step = [], EngineCore.step

    def interrupt_fourth_step(self, *args):
        steps.append(self)
        if len(steps) == 4:
            signal.raise_signal(signal.SIGINT)
        return step(self, *args)

    monkeypatch.setattr(EngineCore, "step", interrupt_fourth_step)
    status, output, _ = run_interactive_chat("dropped\x03AC\x1b[DB\r\x1b[200~D\nE\x1b[201~\r", "-n", 20)
    model, (interrupted_reply, second_reply) = load_stub_model(tmp_path), output.splitlines()
    assert (
        status == 0
        and 0 < len(interrupted_reply) < 5
        and generate_greedy_reply(model, "ABC").startswith(interrupted_reply)
    )
    assert second_reply == generate_greedy_reply(model, "ABC", interrupted_reply, "D\nE", max_tokens=20)


def test_sigint_exits_a_non_interactive_chat(run_stub_command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"A\nB\n")))
    monkeypatch.setattr(EngineCore, "step", lambda *_: signal.raise_signal(signal.SIGINT))
    assert run_stub_command("chat")[:2] == (130, "\n")


def test_unknown_slash_command_is_not_sent(run_stub_command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"/claer\n/Set a b\n//a b\n/clear\n/a/b\n")))
    status, output, stderr = run_stub_command("chat", "-n", 6)
    expected_replies = [generate_greedy_reply(load_stub_model(tmp_path), text) for text in ("/a b", "/a/b")]
    assert (status, output.splitlines(), stderr.count("Unknown command")) == (0, expected_replies, 2)


def test_chat_writes_dimmed_reasoning_to_stderr_and_content_to_stdout(run_cli, tmp_path, monkeypatch):
    scripted_output = ScriptedOutput(monkeypatch, load_template_model(tmp_path, "qwen3-coder").tokenizer)
    scripted_output.texts = ["R\n</think>\n\nA"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"One\nTwo\n")))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    status, output, stderr = run_cli(
        "chat", tmp_path / "stub.gguf", "--spec", tmp_path / "stub.yaml", "--device", "numpy"
    )
    assert (status, output, stderr.count("\x1b[2mR\x1b[0m\n")) == (0, "A\nA\n", 2)
    assert scripted_output.prompts[1].startswith(scripted_output.prompts[0] + scripted_output.texts[0])


def test_run_takes_a_positional_prompt_a_system_prompt_and_a_penalty(run_stub_command, tmp_path):
    messages, model = [{"role": "system", "content": "S"}, *make_user_messages("A")], load_stub_model(tmp_path)
    expected = "".join(model.generate(messages, 20, temperature=0, repeat_penalty=3))
    assert expected != "".join(model.generate(messages, 20, temperature=0))
    assert run_stub_command("run", "A", "--system", "S", "--repeat-penalty", 3, "-n", 20)[:2] == (0, expected + "\n")
    for options, message in ((["A", "-p", "B"], "both as an argument"), (["A", "--system", "S", "--raw"], "--raw")):
        status, _, stderr = run_stub_command("run", *options)
        assert status == 2 and message in stderr


def test_json_schema_starts_after_reasoning_that_the_template_opens(tmp_path, monkeypatch):
    model, prompts = load_template_model(tmp_path, "glm4.7"), []
    monkeypatch.setattr(
        "gpuplan.api.model.Generation", lambda _, __, request, ___: prompts.append(request.prompt_token_ids)
    )
    model.generate("A", json_schema=SCHEMA)
    assert model.tokenizer.decode(prompts[0]).endswith("<think></think>")


@pytest.mark.slow
def test_chat_continues_after_trimming_a_full_context(run_interactive_chat, tmp_path):
    status, output, stderr = run_interactive_chat("A\rB\r/trim\rB\r", "--context", 64)
    assert status == 0 and "64 tokens is full" in stderr and "Not sent" in stderr and "Turns removed: 1" in stderr
    assert output.splitlines() == [
        generate_greedy_reply(load_stub_model(tmp_path, context=64), text, max_tokens=None) for text in "AB"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("mixer", TOKEN_MIXERS)
def test_json_schema_does_not_affect_later_generations(tmp_path, device, mixer):
    model = load_stub_model(tmp_path, mixer, device=device, context=64)
    expected = generate_greedy_reply(model, "A")
    for seed in range(3):
        jsonschema.validate(json.loads("".join(model.generate("A", json_schema=SCHEMA, seed=seed))), SCHEMA)
    assert generate_greedy_reply(model, "A") == expected
    with pytest.raises(UserError, match="JSON Schema must be an object"):
        model.generate(make_user_messages("A"), json_schema="{}")


@pytest.mark.slow
def test_run_accepts_json_schema_as_path_or_inline(run_stub_command, tmp_path, monkeypatch):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMA, ensure_ascii=False), encoding="utf-8-sig")
    for schema_argument in (path, json.dumps(SCHEMA)):
        jsonschema.validate(json.loads(run_stub_command("run", "-p", "A", "--json-schema", schema_argument)[1]), SCHEMA)
    assert "may be incomplete" in run_stub_command("run", "-p", "A", "-n", 2, "--json-schema", path)[2]
    for schema_argument, message in (
        ("{", "not JSON"),
        ('{"type": "thing"}', "thing"),
        (tmp_path / "none.json", "none.json"),
    ):
        status, _, stderr = run_stub_command("run", "-p", "A", "--json-schema", schema_argument)
        assert status == 2 and message in stderr
    monkeypatch.setitem(sys.modules, "llguidance", None)
    monkeypatch.delitem(sys.modules, "gpuplan.text.grammar")
    assert "gpuplan[structured]" in run_stub_command("run", "-p", "A", "--json-schema", path)[2]
