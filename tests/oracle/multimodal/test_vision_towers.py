"""The vision towers against small random models: compared with transformers and, as GGUF, with llama.cpp."""

import json
import re
import shutil
from functools import cache

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

import gpuplan
from benchmarks.conversion import projectors
from benchmarks.convert import convert_to_gguf, convert_to_mmproj
from gpuplan.inputs.image_processing import ImageProcessor
from gpuplan.inputs.image_resizing import BoundedArea, FixedArea, Tiles
from gpuplan.runtime.model_source import ModelSource
from specs.binding.binder import bind_spec
from specs.support.errors import UserError
from tests.oracle.multimodal.vision_models import (
    FAMILIES,
    PUBLISHED_CONFIGS,
    create_image,
    create_processor,
    save_sparse_model,
    save_vision_model,
)
from tests.oracle.random_models import TOKEN_IDS, assert_relative_close, search_llama_cpp_log

# The processor settings that an mmproj file does not store.
GGUF_PARAMS = {"smolvlm-unsplit": {"splits_image": False}}
GGUF_PARAMS |= {name: {"max_image_tokens": 70} for name in ("gemma4-clipped", "gemma4-standardized")}
GENERATED_TOKEN_COUNT = 3
GELU_TOLERANCE = 2e-3  # llama.cpp reads GELU from a table of f16 values
IMAGE_SIZES = np.rint(np.exp(np.random.default_rng(0).uniform(0, 9, (2000, 2)))).astype(int).tolist()


@pytest.fixture(scope="module")
def get_vision_model(tmp_path_factory):
    """Return a function from a family's name to transformers' model and its directory, with its GGUF files."""

    @cache
    def save_model(family_name):
        model = save_vision_model(FAMILIES[family_name], directory := tmp_path_factory.mktemp(family_name))
        convert_to_gguf(directory, directory / "model.gguf", f32=True)
        convert_to_mmproj(directory, directory / "mmproj-F32.gguf", f32=True)
        return model, directory

    return save_model


def load_tower(source, device="numpy", **load_options):
    tower = gpuplan.load(source, device=device, precision="exact", **load_options).entry_points["encoder"]
    return tower, ImageProcessor(ModelSource(tower.spec, tower.checkpoint))


def compute_tower_outputs(source, image, device="numpy", **load_options):
    """Return the tower's outputs for `image`, side by side."""
    tower, processor = load_tower(source, device, **load_options)
    runs = processor.process_image(image).tower_inputs
    return np.concatenate([np.hstack(list(tower(**inputs).values())) for inputs in runs])


def compute_expected_outputs(model, family_name, image):
    inputs = FAMILIES[family_name].image_processor([image], return_tensors="pt")
    names = inputs.keys() & {"pixel_values", "image_grid_thw", "image_position_ids"}
    with torch.no_grad():
        outputs = model.model.get_image_features(**{name: inputs[name] for name in names}, return_dict=True)
    features = [outputs.pooler_output, *(outputs.get("deepstack_features") or ())]
    return np.hstack([torch.cat(list(rows)).reshape(-1, 64).numpy() for rows in features])


@pytest.mark.parametrize("family_name", [name for name in FAMILIES if not name.endswith("moe")])
def test_directory_and_mmproj_match_transformers(get_vision_model, family_name):
    model, directory = get_vision_model(family_name)
    for source, params, image in (
        (directory, None, create_image(61, 37)),
        (directory / "model.gguf", GGUF_PARAMS.get(family_name), create_image(9, 14)),
    ):
        expected = compute_expected_outputs(model, family_name, image)
        assert_relative_close(compute_tower_outputs(source, image, params=params), expected)


def create_messages(*images):
    parts = [part for image in images for part in ({"type": "image", "image": image}, {"type": "text", "text": "a+b"})]
    return [{"role": "user", "content": parts}]


def compute_expected_logits(model, processor, messages, token_ids=()):
    """Return the prompt's token ids, and transformers' logits for them and for the further `token_ids`."""
    images = [part["image"] for part in messages[0]["content"] if part["type"] == "image"]
    inputs = processor(
        text=[processor.apply_chat_template(messages)], images=[images], padding=False, return_tensors="pt"
    )
    prompt_token_ids = inputs["input_ids"][0].tolist()
    inputs["input_ids"] = torch.tensor([[*prompt_token_ids, *token_ids]])
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(token_ids)))
    with torch.no_grad():
        return prompt_token_ids, model(**{**inputs, "attention_mask": None}).logits[0].numpy()


@pytest.mark.parametrize("family_name", [name for name in FAMILIES if name != "smolvlm-unsplit"])
def test_prefill_and_decode_with_images_match_transformers(get_vision_model, family_name):
    torch_model, directory = get_vision_model(family_name)
    processor = create_processor(FAMILIES[family_name], directory)
    messages = create_messages(create_image(61, 37), create_image(9, 14))
    gguf_model, model = (
        gpuplan.load(source, device="numpy", precision="exact", params=GGUF_PARAMS.get(family_name))
        for source in (directory / "model.gguf", directory)
    )
    list(generation := model.generate(messages, GENERATED_TOKEN_COUNT, temperature=0))
    prompt_token_ids, expected = compute_expected_logits(torch_model, processor, messages, generation.output_token_ids)
    assert list(model.encode(messages)) == prompt_token_ids
    assert generation.output_token_ids == expected[len(prompt_token_ids) - 1 : -1].argmax(-1).tolist()
    assert_relative_close(model.logits(messages), expected[: len(prompt_token_ids)])
    messages = create_messages(create_image(8, 20))
    assert_relative_close(
        gguf_model.logits(messages, chunk_size=1), compute_expected_logits(torch_model, processor, messages)[1]
    )


def test_device_matches_transformers(get_vision_model, device):
    (model, directory), image = get_vision_model("qwen3.5"), create_image(37, 21)
    expected = compute_expected_outputs(model, "qwen3.5", image)
    assert_relative_close(compute_tower_outputs(directory, image, device), expected)


@pytest.mark.parametrize("family_name", ["qwen3-vl", "gemma4-clipped"])
def test_image_sizes_share_a_plan(get_vision_model, family_name):
    directory = get_vision_model(family_name)[1]
    encoder, processor = gpuplan.load(directory, device="numpy").runner.encoder, load_tower(directory)[1]
    images = create_image(61, 37), create_image(40, 40)
    inputs = [encoder.create_input(*processor.process_image(image).tower_inputs) for image in images]
    assert inputs[0].row_count != inputs[1].row_count
    assert encoder.compile_plan(inputs[0])[0] is encoder.compile_plan(inputs[1])[0]


@pytest.mark.parametrize("family_name", ["smolvlm-unsplit", "gemma3", "qwen3-vl", "gemma4-clipped"])
def test_precompiled_tower_covers_every_image_size(get_vision_model, family_name):
    directory = get_vision_model(family_name)[1]
    model, processor = gpuplan.load(directory, device="numpy"), load_tower(directory)[1]
    model.prompt_encoder.precompile_tower()
    encoder, plan_count = model.runner.encoder, len(model.executable_cache._compiled_graphs)
    for size in ((1, 1), (3, 200), (61, 37), (300, 290)):
        encoder.compile_plan(encoder.create_input(processor.process_image(create_image(*size)).tower_inputs[0]))
    assert len(model.executable_cache._compiled_graphs) == plan_count


# At these sizes, neither program resizes the image or Qwen's position table.
@pytest.mark.parametrize(
    ("family_name", "size"),
    [("smolvlm-unsplit", (24, 24)), ("gemma3", (24, 24)), ("qwen3-vl", (24, 24))]
    + [(name, (120, 84)) for name in ("gemma4-clipped", "gemma4-standardized")],
)
def test_mmproj_matches_llama_cpp(get_vision_model, tmp_path, monkeypatch, family_name, size):
    """llama.cpp logs only the first token's first and last 16 values."""
    (_, directory), image = get_vision_model(family_name), create_image(*size)
    image.save(image_path := tmp_path / "image.png")
    command = ["llama-mtmd-cli", "-m", directory / "model.gguf", "--mmproj", directory / "mmproj-F32.gguf"]
    command += ["--image", image_path, "-p", "a", "-n", "1", "--chat-template", "chatml", "--no-warmup", "-v"]
    command += ["-t", "1", "-c", "512", "-fa", "off", "-dev", "none", "--image-min-tokens", "1"]
    monkeypatch.setenv("MTMD_DEBUG_EMBEDDINGS", "1")
    log = search_llama_cpp_log([*command, "--image-max-tokens", "70"], rb"(?s)first 16 values.*?Stats")[0]
    expected = np.array(re.findall(rb"-?\d+\.\d{6}", log), float)
    actual = compute_tower_outputs(directory / "model.gguf", image, params=GGUF_PARAMS.get(family_name))[0]
    if family_name.startswith("gemma4"):  # this build of llama.cpp normalizes after the projection, not before it
        actual /= np.sqrt(np.mean(actual**2))
    assert_relative_close(np.r_[actual[:16], actual[-16:]], expected, GELU_TOLERANCE)


def test_reads_mmproj_with_swapped_feed_forward_names(get_vision_model, tmp_path, monkeypatch):
    (model, directory), image = get_vision_model("gemma3"), create_image(24, 24)
    monkeypatch.setitem(projectors.NAME_REPLACEMENTS, r"(?<=mlp\.fc)[12]", lambda match: str(3 - int(match[0])))
    convert_to_mmproj(directory, projector_path := tmp_path / "mmproj.gguf", f32=True)
    shapes = {tensor.name: tensor.data.shape for tensor in gguf.GGUFReader(projector_path).tensors}
    assert shapes["v.blk.0.ffn_down.weight"] == (40, 32)
    actual = compute_tower_outputs(shutil.copy(directory / "model.gguf", tmp_path), image)
    assert_relative_close(actual, compute_expected_outputs(model, "gemma3", image))


@pytest.mark.parametrize(("family_name", "other_name"), [("qwen3.5", "qwen3-vl"), ("qwen3-vl", "qwen3.5")])
def test_skips_damaged_mmproj_and_those_of_other_families(get_vision_model, tmp_path, family_name, other_name):
    model_path = shutil.copy(get_vision_model(family_name)[1] / "model.gguf", tmp_path)
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"GGUF")
    for name, label in ((other_name, "BF16"), ("gemma3", "F32")):
        shutil.copy(get_vision_model(name)[1] / "mmproj-F32.gguf", tmp_path / f"mmproj-{label}.gguf")
    assert "encoder" not in gpuplan.load(model_path, device="numpy").entry_points
    shutil.copy(get_vision_model(family_name)[1] / "mmproj-F32.gguf", tmp_path / "mmproj-Q8_0.gguf")
    assert load_tower(model_path)[0].checkpoint.tensors["mm.0.bias"].path.name == "mmproj-Q8_0.gguf"


@pytest.mark.parametrize(
    ("family_name", "section", "settings", "message"),
    [
        ("smolvlm", "vision_config", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("smolvlm", None, {"max_image_size": {"longest_edge": 12}}, "max_image_size must equal"),
        ("smolvlm", None, {"size": {"longest_edge": 0}}, "longest_edge must be a positive integer"),
        ("qwen3-vl", None, {"do_resize": False}, "do_resize is 'False'"),
        ("qwen3.5", None, {"image_processor_type": "CLIPImageProcessor"}, "image_processor_type is 'CLIP"),
        ("gemma3", None, {"do_pan_and_scan": True}, "do_pan_and_scan is 'True'"),
        ("gemma3", None, {"resample": 9}, "resample must be"),
        ("gemma4-clipped", None, {"max_soft_tokens": 10**6}, "reduce max_image_tokens"),
        ("gemma4-clipped", "vision_config", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
    ],
)
def test_unsupported_setting_rejects_only_images(get_vision_model, tmp_path, family_name, section, settings, message):
    shutil.copytree(get_vision_model(family_name)[1], tmp_path, dirs_exist_ok=True)
    path = tmp_path / ("config.json" if section else "preprocessor_config.json")
    config = json.loads(path.read_text())
    config.get(section, config).update(settings)
    path.write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        load_tower(tmp_path)
    assert np.isfinite(gpuplan.load(tmp_path, device="numpy").logits(TOKEN_IDS[:2])).all()


def test_rejects_transposed_experts(get_vision_model, tmp_path):
    shutil.copytree(get_vision_model("qwen3-vl-moe")[1], tmp_path, dirs_exist_ok=True)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {name: tensors[name].swapaxes(1, 2).copy() for name in tensors if ".experts." in name}, path)
    with pytest.raises(UserError, match="experts transposed; use a GGUF file"):
        gpuplan.load(tmp_path, device="numpy").logits(TOKEN_IDS)


@pytest.mark.parametrize("name", PUBLISHED_CONFIGS)
def test_accepts_published_tower_config(tmp_path, name):
    config, processor_file, token_count = PUBLISHED_CONFIGS[name]
    save_sparse_model(config, processor_file, tmp_path)
    tower, processor = load_tower(tmp_path)
    (inputs,) = processor.process_image(create_image(640, 480)).tower_inputs
    assert len(inputs["pixels"]) == token_count
    graph = bind_spec(tower.spec, tower.checkpoint, {"M": token_count})
    assert graph.outputs["image_embeddings"].shape == (token_count, config["text_config"]["hidden_size"])


def test_area_policies_choose_the_sizes_of_transformers():
    bounded_area, fixed_area = BoundedArea(16, 2, 4096, 3, 256**2, 2048**2), FixedArea(16, 3, 280, 3)
    for height, width in IMAGE_SIZES:
        rows, columns = bounded_area.choose_grid(height, width)
        assert 0 < rows * columns <= 4096
        if max(height, width) <= 200 * min(height, width):  # transformers rejects the rest
            assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, 256**2, 2048**2)
        rows, columns = fixed_area.choose_grid(height, width)
        assert (48 * rows, 48 * columns) == get_aspect_ratio_preserving_size(height, width, 16, 9 * 280, 3)


@pytest.mark.parametrize("longest_edge", [20, 70, 96])
def test_tiles_match_transformers(longest_edge):
    sizes = {"size": {"longest_edge": longest_edge}, "max_image_size": {"longest_edge": 24}}
    processor = transformers.Idefics3ImageProcessorPil(**sizes, do_rescale=False, do_normalize=False)
    for height, width in IMAGE_SIZES[:40]:
        image = create_image(width % 300 + 1, height % 300 + 1)
        views = Tiles(4, 3, 4, 1, longest_edge, 24, splits_image=True).create_views(image)
        expected = processor([image])["pixel_values"][0].transpose(0, 2, 3, 1)
        np.testing.assert_array_equal([np.asarray(view.image) for view in views], expected)
