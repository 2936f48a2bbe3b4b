"""Compare a vision model's time to first token with transformers: Qwen3-VL-2B's shape, random f16 weights.

    python -m benchmarks.vision [--sizes 1024x1024 ...]
    python -m benchmarks.vision --tiny --sizes 64x64 --torch-device cpu     # to try it without CUDA

A time starts from a decoded image, so it includes preprocessing. Each request has a new image, so no cache applies.
A row is printed only if the towers' results match.
"""

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

import gpuplan
from benchmarks.encoders import add_comparison_arguments, measure_median_ms
from gpuplan.inputs.image_processing import ImageProcessor
from gpuplan.runtime.model_source import ModelSource

PROMPT = "Describe this image."
MAX_RELATIVE_ERROR = 0.02  # of transformers' f16 activations, relative to the largest embedding value
SPECIAL_TOKENS = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>"}
CHAT_TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
)
TEXT_CONFIG: dict[str, Any] = {
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "vocab_size": 151936,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
}
TOWER_CONFIG = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
TINY_TEXT_CONFIG = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 320}
TINY_TOWER_CONFIG = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "deepstack_visual_indexes": [0]}
IMAGE_SETTINGS: dict[str, Any] = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def save_random_model(directory: Path, torch_device: str, is_tiny: bool) -> tuple[Any, Any]:
    """Write a checkpoint to `directory`, and return transformers' model and image processor."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: index for index, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    text_config = TEXT_CONFIG | (TINY_TEXT_CONFIG if is_tiny else {})
    tower_config = {**TINY_TOWER_CONFIG, "num_heads": 2} if is_tiny else TOWER_CONFIG
    config = transformers.Qwen3VLConfig(
        text_config=text_config | {"tie_word_embeddings": True},
        vision_config=tower_config | {"out_hidden_size": text_config["hidden_size"]},
        tie_word_embeddings=True,
        **{f"{name}_token_id": tokenizer.token_to_id(text) for name, text in SPECIAL_TOKENS.items()},
    )
    torch.manual_seed(0)
    with torch.device(torch_device):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float16).eval()
    model.save_pretrained(directory)
    has_torchvision = transformers.utils.is_torchvision_available()
    processor_class = transformers.Qwen2VLImageProcessor if has_torchvision else transformers.Qwen2VLImageProcessorPil
    image_processor = processor_class(**IMAGE_SETTINGS, size={"shortest_edge": 64**2, "longest_edge": 4096**2})
    image_processor.save_pretrained(directory)
    return model, image_processor


def generate_images(width: int, height: int) -> Iterator[Image.Image]:
    """Yield one noise image, each time with another first row."""
    rng = np.random.default_rng(0)
    image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
    for index in itertools.count():
        image.paste((index % 256, index // 256 % 256, 0), (0, 0, width, 1))
        yield image


def create_messages(image: Image.Image) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": PROMPT}]}]


def compare_size(model: gpuplan.Model, torch_model: Any, torch_processor: Any, size: str, seconds: float) -> str:
    """Return the table row of images of `size`, which is WIDTHxHEIGHT."""
    images, tower = generate_images(*map(int, size.split("x"))), model.entry_points["encoder"]
    image, torch_device = next(images), torch_model.device
    (tower_inputs,) = ImageProcessor(ModelSource(tower.spec, tower.checkpoint)).process_image(image).tower_inputs
    device_inputs = {name: tower.to_device(array) for name, array in tower_inputs.items()}
    torch_inputs = torch_processor([image], return_tensors="pt").to(torch_device)
    token_ids = torch.tensor([model.encode(create_messages(image))], device=torch_device)
    token_types = (token_ids == torch_model.config.image_token_id).int()

    def run_tower() -> Any:
        outputs = tower.on_device(**device_inputs)
        tower.wait()
        return outputs["image_embeddings"]

    def run_torch_tower() -> Any:
        outputs = torch_model.model.get_image_features(**torch_inputs, return_dict=True)
        torch.get_device_module(torch_device).synchronize()
        return outputs.pooler_output[0]

    def generate_torch_token() -> Any:
        inputs = torch_processor([next(images)], return_tensors="pt").to(torch_device)
        options = {"mm_token_type_ids": token_types, "max_new_tokens": 1, "do_sample": False}
        return torch_model.generate(input_ids=token_ids, **inputs, **options)[0, -1].item()

    def generate_token() -> Any:
        return list(model.generate(create_messages(next(images)), max_tokens=1, temperature=0))

    expected = run_torch_tower().float().cpu().numpy()
    if not (error := np.abs(np.asarray(run_tower()) - expected).max() / np.abs(expected).max()) <= MAX_RELATIVE_ERROR:
        raise SystemExit(f"{size}: relative error {error:.1e} against transformers exceeds {MAX_RELATIVE_ERROR}")
    calls = run_tower, run_torch_tower, generate_token, generate_torch_token
    cells = [size, f"{len(expected):,}", f"{error:.0e}", *(f"{measure_median_ms(call, seconds):.1f}" for call in calls)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", default=["512x512", "1024x1024"], help="of the images, as WIDTHxHEIGHT")
    parser.add_argument("--quantize", help="gpuplan's --quantize")
    add_comparison_arguments(parser, default_seconds=2)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as directory:
        torch_model, torch_processor = save_random_model(Path(directory), arguments.torch_device, arguments.tiny)
        model = gpuplan.load(directory, device=arguments.device, speculate="off", quantize=arguments.quantize)
        adapter = model.executable_cache.require_device("this benchmark").gpu.adapter
        print(f"gpuplan on {adapter.name}, transformers {transformers.__version__} on {arguments.torch_device}\n")
        print("| Image | Tokens | Error | Tower, ms | transformers, ms | First token, ms | transformers, ms |")
        print(f"{'|---' * 7}|")
        for size in arguments.sizes:
            print(compare_size(model, torch_model, torch_processor, size, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
