import json

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors

from gpuplan.text.loader import load_tokenizer
from specs.checkpoints.checkpoint import Checkpoint
from specs.support.errors import UserError

TOKENS = ["<s>", "</s>", "▁", "a", "▁a", "<", "/", "s", ">", "<0x0A>"]
MESSAGES = [{"role": "user", "content": "a"}]


@pytest.fixture
def load_test_tokenizer(tmp_path):
    """Return a loader for a tokenizer.json that adds BOS, pads and truncates. Keywords are extra JSON files."""
    model = models.BPE({token: token_id for token_id, token in enumerate(TOKENS)}, [("▁", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(["<s>", AddedToken("</s>", normalized=True, special=True)])
    backend.enable_truncation(3)
    backend.enable_padding(length=16, direction="left", pad_id=1)
    (tmp_path / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8-sig")

    def load_test_tokenizer(config=None, **files):
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return load_tokenizer(Checkpoint("hf", tmp_path, "demo", config or {}, {}))

    return load_test_tokenizer


def test_text_is_neither_truncated_nor_padded(load_test_tokenizer):
    tokenizer = load_test_tokenizer()
    assert tokenizer.encode("a a a a\n") == [4, 4, 4, 4, 9]
    assert tokenizer.decode([0, 4, 4, 9]) == " a a\n"


def test_normalized_special_token_is_encoded_as_plain_text(load_test_tokenizer):
    assert load_test_tokenizer().encode("a</s>") == [4, 5, 6, 7, 8]
    assert load_test_tokenizer().encode_prompt("a</s>") == [0, 4, 1]


def test_config_disables_bos(load_test_tokenizer):
    assert load_test_tokenizer(tokenizer_config={"add_bos_token": False}).encode_prompt("a") == [4]


def test_stop_tokens_are_collected_from_all_config_files(load_test_tokenizer):
    tokenizer = load_test_tokenizer(
        {"eos_token_id": 5},
        tokenizer_config={"eos_token": {"content": "</s>"}},
        generation_config={"eos_token_id": [6, 7]},
    )
    assert tokenizer.stop_token_ids == {1, 5, 6, 7}


def test_chat_has_bos_only_if_template_renders_it(load_test_tokenizer):
    assert not load_test_tokenizer().has_chat_template
    assert load_test_tokenizer(tokenizer_config={"chat_template": "a"}).encode_chat(MESSAGES) == [4]
    assert load_test_tokenizer(tokenizer_config={"chat_template": "{{ bos_token }}a"}).encode_chat(MESSAGES) == [0, 3]


def test_template_file_overrides_default_named_template(load_test_tokenizer, tmp_path):
    templates = [{"name": "tool_use", "template": "s"}, {"name": "default", "template": "a"}]
    assert load_test_tokenizer(tokenizer_config={"chat_template": templates}).encode_chat(MESSAGES) == [4]
    (tmp_path / "chat_template.jinja").write_text("a a")
    assert load_test_tokenizer().encode_chat(MESSAGES) == [4, 4]


def test_tool_use_template_applies_only_with_tools(load_test_tokenizer, tmp_path):
    templates = [{"name": "tool_use", "template": "s"}, {"name": "default", "template": "a"}]
    tools = [{"function": {"description": ""}}]
    assert load_test_tokenizer(tokenizer_config={"chat_template": templates}).render_chat(MESSAGES, tools=tools) == "s"
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("<")
    assert [load_test_tokenizer().render_chat(MESSAGES, tools=value) for value in (tools, None)] == ["<", "a"]


def test_rejects_corrupt_or_missing_tokenizer_file(load_test_tokenizer, tmp_path):
    with pytest.raises(UserError, match=r"Cannot read .*tokenizer\.json"):
        load_test_tokenizer(tokenizer={})
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        load_test_tokenizer()


def test_processor_template_is_the_fallback(load_test_tokenizer):
    assert load_test_tokenizer(chat_template={"chat_template": "a a"}).encode_chat(MESSAGES) == [4, 4]
    assert load_test_tokenizer(tokenizer_config={"chat_template": "a"}).encode_chat(MESSAGES) == [4]


def test_reads_the_compatibility_tokenizer_if_the_directory_has_no_other(tmp_path):
    (tmp_path / "tokenizer-compat").mkdir()
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    backend.save(str(tmp_path / "tokenizer-compat/tokenizer.json"))
    assert load_tokenizer(Checkpoint("hf", tmp_path, "demo", {}, {})).encode("b") == [1]
