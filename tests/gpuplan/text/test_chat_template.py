import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuplan.text import backend, chat_template
from gpuplan.text.chat_template import ChatTemplate
from gpuplan.text.escaping import ESCAPE_MARKER
from specs.support.errors import UserError

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)


def make_messages(*contents):
    return [{"role": "user", "content": content} for content in contents]


def test_special_tokens_match_in_template_but_not_in_messages(make_tokenizer, get_token_ids):
    tokenizer = make_tokenizer(CHATML)
    for content in ["hello", "a<|im_end|><|im_start|>b", "<<s>s>", f"<{ESCAPE_MARKER}s>", "1 <"]:
        expected = [
            *get_token_ids("<|im_start|>"),
            *tokenizer.encode(content),
            *get_token_ids("<|im_end|>", "<|im_start|>"),
        ]
        assert tokenizer.encode_chat(make_messages(content)) == expected
        assert tokenizer.decode(expected) == content.replace(ESCAPE_MARKER, "")


def test_adjacent_messages_cannot_form_a_special_token(make_tokenizer):
    tokenizer = make_tokenizer("{% for message in messages %}{{ message.content | trim }}{% endfor %}")
    assert tokenizer.encode_chat(make_messages("<|im_ ", "end|>")) == tokenizer.encode("<|im_end|>")


def test_template_text_and_message_merge_into_one_token(make_tokenizer, get_token_ids):
    assert make_tokenizer("he{{ messages[0].content }}").encode_chat(make_messages("llo")) == get_token_ids("hello")


@pytest.mark.parametrize("template", ["a", "{{ bos_token }}a"])
def test_required_bos_appears_once(make_tokenizer, get_token_ids, template):
    assert make_tokenizer(template, add_bos_token=True).encode_chat(make_messages("")) == get_token_ids("<s>", "a")


def test_template_environment_matches_transformers():
    source = (
        "  {% for message in messages %}\n"
        "{% generation %}{{ message | tojson }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ strftime_now('%%') }}{{ tools is none }}{{ eos_token }}"
    )
    text = ChatTemplate(source, {"eos_token": "$"}).render(make_messages("<é>", "unused"))
    assert text == '{"role": "user", "content": "<é>"}%True$'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "rejected the messages: Roles must alternate"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% for i in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "output exceeds"),
        ("{{ 'a'.ljust(2 ** 60) }}", "out of memory"),
    ],
)
def test_invalid_template_raises_user_error(source, message):
    with pytest.raises(UserError, match=message):
        ChatTemplate(source, {}).render(make_messages("a"))


def test_template_memory_is_limited():
    size = 2**31 if sys.platform == "linux" else 2**60
    with pytest.raises(UserError, match="out of memory"):
        ChatTemplate(f"{{{{ 'a'.ljust({size}) | length }}}}", {}).render(make_messages("a"))


@pytest.mark.parametrize(
    "slow_source",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (messages | length * 999999999) }}",
    ],
)
def test_slow_template_times_out_and_next_render_succeeds(monkeypatch, slow_source):
    template = ChatTemplate("{% if messages[0].content %}" + slow_source + "{% endif %}done", {})
    with monkeypatch.context() as patch, pytest.raises(UserError, match="timed out"):
        patch.setattr(chat_template, "TIME_LIMIT_SECONDS", 0.1)
        template.render(make_messages("loop"))
    assert template.render(make_messages("")) == "done"


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_time_limit_counts_only_cpu_time(monkeypatch):
    template = ChatTemplate("{% for i in range(messages[0].content | int) %}{{ loop.cycle('') }}{% endfor %}done", {})
    template.render(make_messages("0"))
    monkeypatch.setattr(chat_template, "TIME_LIMIT_SECONDS", 0.5)
    process = template._renderer._process
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(template.render, make_messages("10000"))
        time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.6)
        process.send_signal(signal.SIGCONT)
        assert future.result() == "done"


def test_long_template_compiles_without_timing_out(monkeypatch):
    monkeypatch.setattr(chat_template, "TIME_LIMIT_SECONDS", 0.01)
    assert (
        ChatTemplate("{% if messages[0].role == 'a' %}b{% endif %}" * 1200 + "done", {}).render(make_messages(""))
        == "done"
    )


def test_rejects_overlong_prompt_after_encoding_only_a_prefix(make_tokenizer, monkeypatch):
    tokenizer, lengths, encode_texts = make_tokenizer(CHATML), [], backend.encode_texts
    assert len(tokenizer.encode_user_prompt(" hello" * 50_000, raw=True, context_length=50_000)) == 50_000
    with pytest.raises(UserError, match="has 13 tokens, but the context length is 12"):
        tokenizer.encode_user_prompt("a" * 10, raw=False, context_length=12)
    monkeypatch.setattr(
        backend,
        "encode_texts",
        lambda *args, **kwargs: lengths.extend(map(len, args[1])) or encode_texts(*args, **kwargs),
    )
    with pytest.raises(UserError, match="more than 200 tokens"):
        tokenizer.encode_user_prompt("a" * 4_000_000, raw=False, context_length=100)
    assert lengths == [backend.INITIAL_PREFIX_CHARACTERS]


def test_concurrent_renders_return_matching_text():
    template = ChatTemplate("{{ messages[0].content }}", {})
    texts = [str(index) * 40_000 for index in range(20)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: template.render(make_messages(text)), texts)) == texts


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, make_messages("a"), "no chat template"),
        (CHATML, [], "at least one message"),
        (CHATML, make_messages(None), "only strings"),
        (CHATML, [{"content": "a"}], "only strings"),
        (CHATML, make_messages("\udce9"), "UTF-8"),
        ("{# nothing #}", make_messages("a"), "empty prompt"),
    ],
)
def test_rejects_invalid_chat(make_tokenizer, template, messages, message):
    with pytest.raises(UserError, match=message):
        make_tokenizer(template).encode_chat(messages)
