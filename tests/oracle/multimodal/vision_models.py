"""Small random vision-language models of each family, with transformers' processors."""

import json
import math
import re
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image

from tests.oracle.model_configs import (
    QWEN_EXPERTS,
    make_config,
    make_gemma3_config,
    make_gemma4_config,
    make_qwen_hybrid_config,
    make_rope_parameters,
)
from tests.oracle.random_models import VOCAB_SIZE, create_random_model, save_tokenizer

SPECIAL_TOKENS = [
    *("\n", "\n\n", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
    *("<|vision_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_end|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|image>", "<|image|>", "<image|>", "<|video|>"),
]
SPECIAL_IDS = {text: VOCAB_SIZE + index for index, text in enumerate(SPECIAL_TOKENS)}
TEXT_CONFIG = {"vocab_size": 128, "max_position_embeddings": 1024}
TOWER_CONFIG = {"hidden_size": 32, "intermediate_size": 40, "patch_size": 4}
SIGLIP_CONFIG = TOWER_CONFIG | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 24}
QWEN_TOWER_CONFIG = TOWER_CONFIG | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 36}
NORMALIZATION = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
CHAT_TEMPLATE = (
    "{% for message in messages %}[{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}]{% endfor %}"
)


class VisionFamily(NamedTuple):
    config: transformers.PreTrainedConfig
    image_processor: transformers.ImageProcessingMixin
    processor_class: type
    marker: str  # what the chat template writes for an image
    processor_options: dict
    named_tokens: dict  # the tokenizer's attributes that the processor reads

    @property
    def chat_template(self):
        return CHAT_TEMPLATE.replace("MARKER", self.marker)


def create_smolvlm_family(longest_edge, tile_size, **image_settings):
    config = transformers.Idefics3Config(
        text_config=make_config("llama", **TEXT_CONFIG),
        vision_config=SIGLIP_CONFIG | {"image_size": tile_size},
        scale_factor=3,
        image_token_id=SPECIAL_IDS["<image>"],
    )
    image_settings |= {"size": {"longest_edge": longest_edge}, "max_image_size": {"longest_edge": tile_size}}
    image_processor = transformers.Idefics3ImageProcessorPil(**NORMALIZATION, **image_settings)
    return VisionFamily(config, image_processor, transformers.Idefics3Processor, "<image>", {"image_seq_len": 4}, {})


def create_qwen_family(config_class, text_config, **tower_settings):
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    token_ids = {f"{key}_token_id": SPECIAL_IDS[f"<|{name}|>"] for key, name in names.items()}
    config = config_class(text_config=text_config, vision_config=QWEN_TOWER_CONFIG | tower_settings, **token_ids)
    size = {"shortest_edge": 6 * 64, "longest_edge": 40 * 64}
    image_processor = transformers.Qwen2VLImageProcessorPil(**NORMALIZATION, patch_size=4, size=size)
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return VisionFamily(config, image_processor, transformers.Qwen3VLProcessor, marker, {"video_processor": None}, {})


def create_gemma3_family():
    named_tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    config = transformers.Gemma3Config(
        text_config=make_gemma3_config(**TEXT_CONFIG, num_hidden_layers=6),
        vision_config=SIGLIP_CONFIG | {"vision_use_head": False},
        mm_tokens_per_image=9,
        **{f"{name}_index": SPECIAL_IDS[text] for name, text in named_tokens.items()},
    )
    image_processor = transformers.Gemma3ImageProcessorPil(**NORMALIZATION, size={"height": 24, "width": 24})
    options = {"image_seq_length": 9}
    return VisionFamily(
        config, image_processor, transformers.Gemma3Processor, "<start_of_image>", options, named_tokens
    )


def create_gemma4_family(text_settings, **tower_settings):
    named_tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    tower_settings |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Gemma4Config(
        text_config=make_gemma4_config(**TEXT_CONFIG, pad_token_id=0, **text_settings),
        vision_config=TOWER_CONFIG | {"position_embedding_size": 256} | tower_settings,
        **{f"{name}_id": SPECIAL_IDS[text] for name, text in named_tokens.items()},
    )
    image_processor = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    options = {"feature_extractor": None, "video_processor": None}
    named_tokens |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<|video|>")
    return VisionFamily(config, image_processor, transformers.Gemma4Processor, "<|image|>", options, named_tokens)


QWEN3_VL_ROPE = make_rope_parameters("default", mrope_section=[6, 5, 5], mrope_interleaved=True)
QWEN3_VL_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    "smolvlm": create_smolvlm_family(78, 26),  # as in SmolVLM-2.2B, patches do not cover the tile
    "smolvlm-unsplit": create_smolvlm_family(24, 24, do_image_splitting=False),
    "qwen3-vl": create_qwen_family(
        transformers.Qwen3VLConfig,
        make_config("qwen3_vl_text", **TEXT_CONFIG, num_hidden_layers=3, head_dim=32, rope_parameters=QWEN3_VL_ROPE),
        deepstack_visual_indexes=[0, 2],
    ),
    "qwen3-vl-moe": create_qwen_family(
        transformers.Qwen3VLMoeConfig,
        make_config("qwen3_vl_moe_text", **TEXT_CONFIG, **QWEN3_VL_EXPERTS, head_dim=32, rope_parameters=QWEN3_VL_ROPE),
        deepstack_visual_indexes=[1],
    ),
    "qwen3.5": create_qwen_family(transformers.Qwen3_5Config, make_qwen_hybrid_config("qwen3_5_text", **TEXT_CONFIG)),
    "qwen3.5-moe": create_qwen_family(
        transformers.Qwen3_5MoeConfig, make_qwen_hybrid_config("qwen3_5_moe_text", **TEXT_CONFIG, **QWEN_EXPERTS)
    ),
    "gemma3": create_gemma3_family(),
    "gemma4-clipped": create_gemma4_family(
        {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 128}, use_clipped_linears=True
    ),
    "gemma4-standardized": create_gemma4_family({"use_bidirectional_attention": "vision"}, standardize=True),
}


HALF_RANGE = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN_IMAGE_SETTINGS = HALF_RANGE | {"size": {"longest_edge": 16777216, "shortest_edge": 65536}}
QWEN_IMAGE_SETTINGS |= {"image_processor_type": "Qwen2VLImageProcessorFast"}
LARGE_QWEN_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
LARGE_TOWER = {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
GEMMA4_TOWER = {"patch_size": 16, "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}
GEMMA4_IMAGE_SETTINGS = {"image_processor": {"image_processor_type": "Gemma4ImageProcessor", "do_normalize": False}}


def make_published_config(family_name, width, tower):
    """Return a config.json with the published `tower`, and a small language model of the published `width`."""
    config = FAMILIES[family_name].config
    text_config = config.text_config.to_dict() | {"hidden_size": width}
    return {"model_type": config.model_type, "text_config": text_config, "vision_config": tower}


# The config, the processor's file, and the token count of a 640 x 480 image. SmolVLM runs with its published weights.
PUBLISHED_CONFIGS = {
    "Qwen3-VL-8B": (
        make_published_config(
            "qwen3-vl", 4096, LARGE_QWEN_TOWER | {"out_hidden_size": 4096, "deepstack_visual_indexes": [8, 16, 24]}
        ),
        ("preprocessor_config.json", QWEN_IMAGE_SETTINGS),
        300,
    ),
    "Qwen3.5-35B-A3B": (
        make_published_config(
            "qwen3.5-moe", 2048, LARGE_QWEN_TOWER | {"out_hidden_size": 2048, "deepstack_visual_indexes": []}
        ),
        ("preprocessor_config.json", QWEN_IMAGE_SETTINGS),
        300,
    ),
    "gemma-3-4b": (
        make_published_config(
            "gemma3", 2560, LARGE_TOWER | {"image_size": 896, "patch_size": 14, "vision_use_head": False}
        ),
        ("preprocessor_config.json", HALF_RANGE | {"do_pan_and_scan": None, "resample": 2}),
        256,
    ),
    "gemma-4-E4B": (
        make_published_config("gemma4-clipped", 2560, GEMMA4_TOWER | {"use_clipped_linears": True}),
        ("processor_config.json", GEMMA4_IMAGE_SETTINGS),
        266,
    ),
    "gemma-4-31B": (
        make_published_config(
            "gemma4-standardized",
            5376,
            GEMMA4_TOWER | LARGE_TOWER | {"num_key_value_heads": 16, "head_dim": 72, "standardize": True},
        ),
        ("processor_config.json", GEMMA4_IMAGE_SETTINGS),
        266,
    ),
}


def save_vision_model(family, directory):
    """Save a random model with its tokenizer, chat template and image processor, and return the model."""
    model = create_random_model(family.config)
    # llama.cpp clips an input in place, so the matrices that read it need equal limits.
    for name, buffer in model.named_buffers():
        if name.endswith(("input_min", "input_max")):
            buffer.copy_(model.get_buffer(re.sub(r"\.[kv]_proj", ".q_proj", name).replace(".up_proj", ".gate_proj")))
    model.save_pretrained(directory)
    save_tokenizer(directory, SPECIAL_TOKENS)
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": family.chat_template}))
    family.image_processor.save_pretrained(directory)
    return model


def save_sparse_model(config, processor_file, directory):
    """Write the JSON files, and a sparse safetensors file with the tensors that transformers creates for `config`."""
    for file_name, content in (("config.json", config), processor_file):
        (directory / file_name).write_text(json.dumps(content))
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(directory))
    header, offset = {}, 0
    for name, tensor in model.state_dict().items():
        start, offset = offset, offset + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, offset]}
    header_bytes = json.dumps(header).encode()
    with (directory / "model.safetensors").open("wb") as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        file.truncate(file.tell() + offset)


def create_processor(family, directory):
    """Return transformers' processor, without its video processor, which needs torchvision."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(directory / "tokenizer.json"), extra_special_tokens=family.named_tokens
    )
    with mock.patch.object(family.processor_class, "check_argument_for_proper_class"):
        return family.processor_class(
            image_processor=family.image_processor,
            tokenizer=tokenizer,
            chat_template=family.chat_template,
            **family.processor_options,
        )


def create_image(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8))
