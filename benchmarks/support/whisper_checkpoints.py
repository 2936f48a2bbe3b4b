"""Whisper model directories with random weights, in the shape of large-v3-turbo or a tiny one."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.support.encoder_checkpoints import (
    ModelConfig,
    NamedShapes,
    generate_affine_shapes,
    write_random_weights,
)

LANGUAGES = ("en", "de", "fr")
CONTROL_TOKENS = ("translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps")


def _create_config(width: int, head_count: int, encoder_layer_count: int, decoder_layer_count: int) -> ModelConfig:
    sizes = {"attention_heads": head_count, "ffn_dim": 4 * width}
    return {
        "model_type": "whisper",
        "d_model": width,
        "encoder_layers": encoder_layer_count,
        "decoder_layers": decoder_layer_count,
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
    }


TURBO_CONFIG = {**_create_config(1280, 20, 32, 4), "num_mel_bins": 128, "vocab_size": 51866} | {
    "max_source_positions": 1500,
    "max_target_positions": 448,
}
# Its window is 1 second.
TINY_CONFIG = {**_create_config(32, 2, 2, 1), "num_mel_bins": 16, "vocab_size": 320} | {
    "max_source_positions": 50,
    "max_target_positions": 32,
}


def write_whisper_directory(
    directory: Path, config: ModelConfig, *, is_multilingual: bool = True, dtype: str = "float32"
) -> Path:
    names = ["endoftext", "startoftranscript", *LANGUAGES, *CONTROL_TOKENS]
    end_id = config["vocab_size"] - config["max_source_positions"] - 1 - len(names)
    ids = {name: end_id + index for index, name in enumerate(names)}
    token_config = {f"{role}_token_id": end_id for role in ("bos", "eos", "pad")}
    token_config["decoder_start_token_id"] = ids["startoftranscript"]
    generation_config = {
        **token_config,
        "is_multilingual": is_multilingual,
        "no_timestamps_token_id": ids["notimestamps"],
        "prev_sot_token_id": ids["startofprev"],
        "max_length": config["max_target_positions"],
        "max_initial_timestamp_index": config["max_source_positions"] // 30,
        "suppress_tokens": [*range(1, 90), *(ids[name] for name in names[1:-1])],
        "begin_suppress_tokens": [220, end_id],
    }
    if is_multilingual:
        generation_config["lang_to_id"] = {f"<|{name}|>": ids[name] for name in LANGUAGES}
        generation_config["task_to_id"] = {name: ids[name] for name in CONTROL_TOKENS[:2]}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps({**config, **token_config}))
    (directory / "generation_config.json").write_text(json.dumps(generation_config))
    _write_tokenizer(directory / "tokenizer.json", end_id, [f"<|{name}|>" for name in names])
    write_random_weights(directory, _generate_shapes(config), dtype)
    return directory


def _write_tokenizer(path: Path, text_token_count: int, special_tokens: list[str]) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(f"Ġ{index}" for index in range(len(alphabet), text_token_count))]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.save(str(path))


def _generate_shapes(config: ModelConfig) -> NamedShapes:
    width = config["d_model"]
    yield from generate_affine_shapes("model.encoder.conv1", width, config["num_mel_bins"], 3)
    yield from generate_affine_shapes("model.encoder.conv2", width, width, 3)
    yield "model.decoder.embed_tokens.weight", (config["vocab_size"], width)
    for part, side, attention_names in (
        ("encoder", "source", ["self_attn"]),
        ("decoder", "target", ["self_attn", "encoder_attn"]),
    ):
        yield f"model.{part}.embed_positions.weight", (config[f"max_{side}_positions"], width)
        yield from generate_affine_shapes(f"model.{part}.layer_norm", width)
        for index in range(config[f"{part}_layers"]):
            layer = f"model.{part}.layers.{index}"
            for name in attention_names:
                yield f"{layer}.{name}.k_proj.weight", (width, width)
                yield from generate_affine_shapes(f"{layer}.{name}_layer_norm", width)
                for projection in ("q", "v", "out"):
                    yield from generate_affine_shapes(f"{layer}.{name}.{projection}_proj", width, width)
            yield from generate_affine_shapes(f"{layer}.final_layer_norm", width)
            yield from generate_affine_shapes(f"{layer}.fc1", config[f"{part}_ffn_dim"], width)
            yield from generate_affine_shapes(f"{layer}.fc2", width, config[f"{part}_ffn_dim"])
