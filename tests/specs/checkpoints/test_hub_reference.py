import pytest

from gpuplan.runtime.model_source import get_model_name
from specs.checkpoints.hub_reference import HubReference, parse_hub_reference
from specs.support.errors import UserError

REPO_URL = "https://huggingface.co/org/repo"


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ("org/repo", {}),
        ("org/repo@v1.0", {"revision": "v1.0"}),
        ("org/repo@refs/pr/3:Q8_0", {"revision": "refs/pr/3", "quantization": "Q8_0"}),
        ("org/repo:Q8_0@v1", {"revision": "v1", "quantization": "Q8_0"}),
        ("org/repo@v1:a/m b.gguf", {"revision": "v1", "path": "a/m b.gguf"}),
        ("org/repo:m.gguf@v1", {"revision": "v1", "path": "m.gguf"}),
        (REPO_URL, {}),
        (f" {REPO_URL}/\n", {}),
        (f"{REPO_URL}.git", {}),
        (f"{REPO_URL}?library=transformers#usage", {}),
        (f"{REPO_URL}/tree/main", {}),
        (f"{REPO_URL}/tree/v1/Q8_0", {"revision": "v1", "path": "Q8_0"}),
        (f"{REPO_URL}/commit/abc123", {"revision": "abc123"}),
        (f"{REPO_URL}/blob/refs%2Fpr%2F3/m%20b.gguf", {"revision": "refs/pr/3", "path": "m b.gguf"}),
        (f"{REPO_URL}/resolve/refs/pr/3/a/m.gguf?download=true", {"revision": "refs/pr/3", "path": "a/m.gguf"}),
        (f"{REPO_URL}?show_file_info=a%2Fm.gguf", {"path": "a/m.gguf"}),
        ("www.huggingface.co/org/repo", {}),
        ("hf.co/org/repo:Q8_0", {"quantization": "Q8_0"}),
        ("hf://org/repo:Q8_0", {"quantization": "Q8_0"}),
        ("hf://models/org/repo@v1/a/m.gguf", {"revision": "v1", "path": "a/m.gguf"}),
        ("https://mirror.example/org/repo", {}),
    ],
)
def test_parses_hub_ids_and_urls(monkeypatch, source, fields):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.example/")
    assert parse_hub_reference(source) == HubReference("org/repo", **fields)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("https://other.example/org/repo", "not a Hugging Face hub URL"),
        ("https://huggingface.co/datasets/org/repo", "not the URL of a model repository"),
        (f"{REPO_URL}/discussions/3", "not the URL of a model repository"),
        ("org/repo@../v1", "not a valid revision"),
        ("org/repo:../m.gguf", "not a valid path"),
    ],
)
def test_rejects_invalid_references(source, message):
    with pytest.raises(UserError, match=message):
        parse_hub_reference(source)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("models/m.gguf", "m.gguf"),
        ("org/repo:Q8_0", "repo:Q8_0"),
        ("org/repo@refs/pr/3", "repo"),
        (f"{REPO_URL}/tree/main", "repo"),
        (f"{REPO_URL}/resolve/main/m.gguf?download=true", "m.gguf"),
    ],
)
def test_model_name_omits_revision_and_query(source, expected):
    assert get_model_name(source) == expected
