import json
import tempfile
import threading
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

from gpuplan.runtime.model_source import read_model_source
from specs.checkpoints.loader import open_checkpoint
from specs.support.errors import UserError
from tests.support.files.gguf_files import open_gguf_writer
from tests.support.mock_hub import MockHub
from tests.support.spec_helpers import write_spec


def create_gguf(architecture="llama", tensors=("blk.0.w",), metadata=None):
    with tempfile.TemporaryDirectory() as directory:
        with open_gguf_writer(path := Path(directory) / "model.gguf", architecture) as writer:
            for key, value in (metadata or {}).items():
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
            for name in tensors:
                writer.add_tensor(name, np.zeros(8, np.float32))
        return path.read_bytes()


def create_shards(stem):
    metadata = {"split.count": 2, "split.tensors.count": 2}
    return {
        f"{stem}-0000{index + 1}-of-00002.gguf": create_gguf(tensors=[f"blk.{index}.w"], metadata=metadata)
        for index in range(2)
    }


METADATA_FILES = {"config.json": b'{"model_type": "demo"}', "tokenizer.json": b"{}", "tokenizer_config.json": b"{}"}
WEIGHT_FILES = {"model.safetensors": save({"w": np.zeros(2, np.float32)})}
MODEL_BYTES = create_gguf()
SHARD_FILES = create_shards("Q8_0/m-Q8_0")
UNLABELLED_SHARD_FILES = create_shards("Q5_K_M/model")
GGUF_NAMES = ["m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q6_K_L.gguf"]
GGUF_FILES = dict.fromkeys(GGUF_NAMES, MODEL_BYTES) | SHARD_FILES | UNLABELLED_SHARD_FILES
AUXILIARY_FILES = {
    "an adapter": create_gguf(metadata={"general.type": "adapter"}),
    "an importance matrix": create_gguf(metadata={"general.type": "imatrix"}),
    "a multimodal projector": create_gguf("clip", metadata={"clip.has_vision_encoder": True}),
    "a draft head": create_gguf("qwen35", ["token_embd.weight", "blk.24.nextn.eh_proj.weight", "blk.24.w"]),
}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


def resolve_file(source):
    """Return the commit and the repository path that `source` opens."""
    return tuple(open_checkpoint(source).path.as_posix().partition("/snapshots/")[2].split("/", 1))


def assert_opens_without_requests(hub, source, expected):
    request_count = hub.request_count
    assert resolve_file(source) == expected
    assert hub.request_count == request_count


def cache_files_with_hub_client(*names):
    for name in names:
        huggingface_hub.hf_hub_download("org/repo", name)


def test_downloads_only_required_files_once(hub):
    unused_files = ["onnx/model.onnx", "onnx/config.json", "pytorch_model.bin", "m-Q4_K_M.gguf", "x.safetensors"]
    hub.push_commit(METADATA_FILES | WEIGHT_FILES | dict.fromkeys(unused_files, b""))
    assert open_checkpoint("org/repo") == open_checkpoint("org/repo")
    assert hub.downloaded_files == [*METADATA_FILES, *WEIGHT_FILES]
    assert hub.listing_count == 1


@pytest.mark.parametrize("shard", ["part.safetensors", "weights/part.safetensors"])
def test_downloads_shards_listed_in_index(hub, shard):
    index = json.dumps({"weight_map": {"w": shard}}).encode()
    shards = {shard: WEIGHT_FILES["model.safetensors"], "consolidated.safetensors": b""}
    commit = hub.push_commit(METADATA_FILES | {"model.safetensors.index.json": index} | shards)
    assert list(open_checkpoint("org/repo").tensors) == ["w"]
    assert "consolidated.safetensors" not in hub.downloaded_files
    assert_opens_without_requests(hub, "org/repo", (commit,))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("org/repo", ["m-Q4_K_M.gguf"]),
        ("org/repo:q4_k_m", ["m-Q4_K_M.gguf"]),
        ("org/repo:UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("org/repo:F16", ["m.f16.gguf"]),
        ("org/repo:Q8_0", [*SHARD_FILES]),
        ("org/repo:Q5_K_M", [*UNLABELLED_SHARD_FILES]),
        ("org/repo:m-BF16.gguf", ["m-BF16.gguf"]),
        ("org/repo:Q8_0/m-Q8_0-00002-of-00002.gguf", [*SHARD_FILES]),
        ("org/repo:m-Q8_0-00001-of-00002.gguf", [*SHARD_FILES]),
        ("hf://org/repo/Q5_K_M", [*UNLABELLED_SHARD_FILES]),
        ("https://huggingface.co/org/repo/resolve/main/m.f16.gguf?download=true", ["m.f16.gguf"]),
    ],
)
def test_selects_gguf_files_and_reopens_them_offline(hub, source, expected):
    commit = hub.push_commit(GGUF_FILES)
    assert resolve_file(source) == (commit, expected[0])
    assert hub.downloaded_files == expected
    assert_opens_without_requests(hub, source, (commit, expected[0]))


def test_opens_safetensors_in_a_subdirectory(hub):
    commit = hub.push_commit({f"small/{name}": data for name, data in (METADATA_FILES | WEIGHT_FILES).items()})
    assert resolve_file("hf://org/repo/small") == (commit, "small")
    assert_opens_without_requests(hub, "hf://org/repo/small/config.json", (commit, "small"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("org/repo:Q6_K", r"no Q6_K file.*BF16, Q2_K, Q4_K_M, Q5_K_M, Q6_K_L, Q8_0, f16"),
        ("org/repo:m-BF17.gguf", r"no file m-BF17\.gguf.*m-BF16\.gguf"),
        ("org/repo@v9", "no branch, tag or commit 'v9'"),
        ("org/repo:Q2_K", "lacks the shard m-Q2_K-00002-of-00002.gguf"),
        ("org/other", "No such file, directory or hub repository: org/other"),
    ],
)
def test_reports_missing_models_before_downloading(hub, source, message):
    hub.push_commit(GGUF_FILES | {"m-Q2_K-00001-of-00002.gguf": MODEL_BYTES})
    with pytest.raises(UserError, match=message):
        open_checkpoint(source)
    assert hub.downloaded_files == []


@pytest.mark.parametrize(
    "name",
    [
        *(f"{word}-demo-Q8_0.gguf" for word in ("mtp", "eagle3", "dflash", "mmproj", "imatrix", "lora")),
        *(f"demo-{word}-Q8_0.gguf" for word in ("MTP", "draft", "mmproj", "LoRA", "adapter")),
        "MTP/demo-Q8_0.gguf",
    ],
)
def test_never_selects_a_file_with_an_auxiliary_name(hub, name):
    hub.push_commit({name: MODEL_BYTES, "demo-Q4_0.gguf": MODEL_BYTES})
    cache_files_with_hub_client(name)
    with pytest.raises(UserError, match=r"no Q8_0 file.*one of: Q4_0,"):
        open_checkpoint("org/repo:Q8_0")
    hub.push_commit({name: MODEL_BYTES, "demo-with-a-longer-name-Q8_0.gguf": MODEL_BYTES})
    assert resolve_file("org/repo:Q8_0")[1] == "demo-with-a-longer-name-Q8_0.gguf"


@pytest.mark.parametrize("kind", AUXILIARY_FILES)
def test_never_selects_a_file_with_an_auxiliary_header(hub, kind):
    hub.push_commit({"a-Q8_0.gguf": AUXILIARY_FILES[kind]})
    for source in ("org/repo", "org/repo:Q8_0"):
        with pytest.raises(UserError, match="GGUF model"):
            open_checkpoint(source)
    with pytest.raises(UserError, match=f"is {kind}.*not a model"):
        read_model_source("org/repo:a-Q8_0.gguf", None)
    commit = hub.push_commit({"a-Q8_0.gguf": AUXILIARY_FILES[kind], "model-Q8_0.gguf": MODEL_BYTES})
    assert resolve_file("org/repo:Q8_0") == (commit, "model-Q8_0.gguf")
    assert hub.downloaded_files == ["model-Q8_0.gguf"]
    assert_opens_without_requests(hub, "org/repo:Q8_0", (commit, "model-Q8_0.gguf"))


@pytest.mark.parametrize("name", ["demo-MTP-Q8_0.gguf", "demo-Q8_0-imatrix.gguf", "demo-lora-merged.Q8_0.gguf"])
def test_selects_a_complete_model_whose_name_has_an_auxiliary_word(hub, name):
    model_with_draft_layer = create_gguf("qwen35", ["blk.0.w", "blk.1.nextn.eh_proj.weight"])
    hub.push_commit({name: model_with_draft_layer, "mtp-demo-Q8_0.gguf": MODEL_BYTES, "demo.imatrix.gguf": MODEL_BYTES})
    assert resolve_file("org/repo")[1] == resolve_file("org/repo:Q8_0")[1] == name


@pytest.mark.parametrize("first_source", ["org/repo", "org/repo:Q8_0"])
def test_opens_the_only_gguf_model_offline(hub, first_source):
    commit = hub.push_commit({"m-Q8_0.gguf": MODEL_BYTES, "mmproj-F16.gguf": MODEL_BYTES, "config.json": b"{}"})
    open_checkpoint(first_source)
    assert_opens_without_requests(hub, "org/repo", (commit, "m-Q8_0.gguf"))


def test_gguf_file_cached_by_client_is_default_only_offline(hub):
    hub.push_commit(GGUF_FILES)
    cache_files_with_hub_client("m-BF16.gguf")
    hub.is_online = False
    assert resolve_file("org/repo")[1] == "m-BF16.gguf"
    hub.is_online = True
    assert resolve_file("org/repo")[1] == "m-Q4_K_M.gguf"


def test_does_not_substitute_another_quantization_for_a_known_default(hub):
    hub.push_commit(GGUF_FILES)
    open_checkpoint("org/repo:BF16")
    hub.is_online = False
    with pytest.raises(UserError, match="downloading it from the hub failed"):
        open_checkpoint("org/repo")


def test_cached_quantization_remains_usable_after_later_commit(hub):
    first_commit = hub.push_commit(GGUF_FILES)
    open_checkpoint("org/repo:BF16")
    second_commit = hub.push_commit(GGUF_FILES)
    assert resolve_file("org/repo:F16") == (second_commit, "m.f16.gguf")
    assert_opens_without_requests(hub, "org/repo:BF16", (first_commit, "m-BF16.gguf"))


@pytest.mark.parametrize("files", [METADATA_FILES | WEIGHT_FILES, SHARD_FILES], ids=["safetensors", "gguf"])
def test_downloads_all_files_from_one_commit(hub, files):
    commit = hub.push_commit(files)
    hub.after_listing_hook = lambda: hub.push_commit(dict.fromkeys(files, b"pushed during the download"))
    assert resolve_file("org/repo")[0] == commit
    cached_path = huggingface_hub.try_to_load_from_cache("org/repo", next(iter(files)))
    assert Path(cached_path).read_bytes() == next(iter(files.values()))
    assert huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3", f"{1:040x}"])
def test_caches_each_revision_separately(hub, revision):
    commit, main_commit = hub.push_commit(GGUF_FILES, revision), hub.push_commit(GGUF_FILES)
    assert resolve_file(f"org/repo@{revision}:F16") == (commit, "m.f16.gguf")
    assert resolve_file("org/repo:F16") == (main_commit, "m.f16.gguf")
    assert_opens_without_requests(hub, f"org/repo@{revision}:F16", (commit, "m.f16.gguf"))


@pytest.mark.parametrize("range_status", [206, 200])
@pytest.mark.parametrize("is_gguf", [False, True])
def test_checks_the_architecture_before_downloading_weights(hub, tmp_path, is_gguf, range_status):
    large_header = create_gguf("demo", metadata={"tokenizer.chat_template": "x" * 300_000})
    files = {"m-Q4_K_M.gguf": large_header} if is_gguf else METADATA_FILES | WEIGHT_FILES
    hub.push_commit(files)
    hub.range_status = range_status
    with pytest.raises(UserError, match="no bundled spec describes the architecture 'demo'"):
        read_model_source("org/repo", None)
    assert hub.downloaded_files == ([] if is_gguf else ["config.json"])
    assert read_model_source("org/repo", write_spec(tmp_path, "")).checkpoint.architecture == "demo"
    assert hub.downloaded_files == list(files)


def test_checks_the_first_shard_if_the_range_request_fails(hub):
    first_shard = next(iter(SHARD_FILES))
    hub.push_commit(SHARD_FILES | {first_shard: create_gguf("demo")})
    hub.range_status = 416
    with pytest.raises(UserError, match="architecture 'demo'"):
        read_model_source("org/repo", None)
    assert hub.downloaded_files == [first_shard]


def test_resumes_interrupted_download(hub):
    hub.push_commit(GGUF_FILES)
    cache_files_with_hub_client(next(iter(SHARD_FILES)))
    open_checkpoint("org/repo:Q8_0")
    assert hub.downloaded_files == list(SHARD_FILES)


def test_cached_weights_open_offline_and_download_tokenizer_online(hub):
    hub.push_commit(METADATA_FILES | WEIGHT_FILES)
    cache_files_with_hub_client("config.json", "model.safetensors")
    hub.is_online = False
    assert open_checkpoint("org/repo").architecture == "demo"
    hub.is_online = True
    assert (open_checkpoint("org/repo").path / "tokenizer.json").is_file()


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"id2label": {"0": "cat"}}, {"preprocessor_config.json": b"{}"}),
        (
            {"architectures": ["DemoModel"]},
            {"modules.json": b'[{"type": "a.Pooling", "path": "p"}]', "p/config.json": b"{}"},
        ),
    ],
)
def test_downloads_preprocessor_or_pooling_missing_from_cache(hub, config, settings):
    files = METADATA_FILES | WEIGHT_FILES | {"config.json": json.dumps({"model_type": "demo", **config}).encode()}
    hub.push_commit(files | settings)
    cache_files_with_hub_client(*files)
    assert all((open_checkpoint("org/repo").path / name).is_file() for name in settings)
    assert (open_checkpoint("org/repo").architecture, hub.listing_count) == ("demo", 1)


@pytest.mark.parametrize("source", ["m.gguf", "models/m.gguf", "./org/repo", "a/b/c", "/no/such", "directory"])
def test_mistyped_path_sends_no_hub_request(hub, source):
    with pytest.raises(UserError, match="No such file"):
        open_checkpoint(source)
    assert hub.request_count == 0


def test_ambiguous_source_reports_path_and_hub_errors(hub):
    hub.is_online = False
    with pytest.raises(UserError, match=r"No such file or directory: models/typo.*503"):
        open_checkpoint("models/typo")


def test_suggests_similar_file_name(tmp_path):
    (tmp_path / "smol.gguf").touch()
    with pytest.raises(UserError, match=r"Did you mean 'smol\.gguf'"):
        open_checkpoint("smoll.gguf")


def create_projector_files(model_name, projector_name):
    projector_metadata = {"clip.projector_type": "idefics3", "clip.vision.projection_dim": 8}
    return {
        model_name: create_gguf(metadata={"llama.embedding_length": 8}),
        "mmproj-Q8_0.gguf": b"",
        projector_name: create_gguf("clip", ["v.w"], projector_metadata),
    }


PROJECTOR_SPEC = """
spec: 1
inputs: {x: f32}
outputs: [x]
entry_points:
  encoder:
    when: kind == 'idefics3'
    params: {kind: {gguf: clip.projector_type, default: null}}
    outputs: [x]
"""


@pytest.mark.parametrize("model_name", ["m-Q4_K_M.gguf", "Q4_K_M/m-Q4_K_M.gguf"])
def test_downloads_one_projector_for_a_spec_with_a_tower(hub, tmp_path, model_name):
    hub.push_commit(create_projector_files(model_name, "mmproj-F16.gguf"))
    (spec_path := tmp_path / "tower.yaml").write_text(PROJECTOR_SPEC)
    (text_spec_path := tmp_path / "text.yaml").write_text(PROJECTOR_SPEC.partition("entry_points")[0])
    read_model_source("org/repo", text_spec_path)
    assert hub.downloaded_files == [model_name]
    assert "v.w" in read_model_source("org/repo", spec_path).checkpoint.tensors
    request_count = hub.request_count
    assert "v.w" in read_model_source("org/repo", spec_path).checkpoint.tensors
    assert (hub.downloaded_files, hub.request_count) == ([model_name, "mmproj-F16.gguf"], request_count)


def test_cached_model_opens_offline_without_its_projector(hub, tmp_path, capsys):
    hub.push_commit(create_projector_files("m-Q4_K_M.gguf", "mmproj-F16.gguf"))
    open_checkpoint("org/repo")
    hub.is_online = False
    (spec_path := tmp_path / "tower.yaml").write_text(PROJECTOR_SPEC)
    assert list(read_model_source("org/repo", spec_path).checkpoint.tensors) == ["blk.0.w"]
    assert "mmproj-F16.gguf from org/repo failed" in capsys.readouterr().err
