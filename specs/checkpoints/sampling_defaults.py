"""The sampling settings that a checkpoint recommends, in generation_config.json or under general.sampling."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.huggingface import GENERATION_CONFIG
from specs.checkpoints.json_files import read_optional_json
from specs.ir.sampling import SamplingParams
from specs.support.errors import UserError

GGUF_PREFIX = "general.sampling."
FIELD_BY_KEY = {
    "temperature": "temperature",
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}
# Settings that the sampler does not take from a checkpoint, each with the value that disables it.
# GGUF's penalty_repeat is among them, since it covers only a window of recent tokens.
UNSUPPORTED_SETTINGS = {
    **dict.fromkeys(("penalty_repeat", "typical_p", "num_beams"), 1),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "xtc_probability", "mirostat"), 0),
}


class SamplingDefaults(NamedTuple):
    sampling: SamplingParams
    ignored_settings: list[str]  # "key=value" for each unsupported or invalid setting


def read_sampling_defaults(checkpoint: Checkpoint | None) -> SamplingDefaults:
    """Return the sampling settings of `checkpoint`. Absent fields keep the defaults of `SamplingParams`."""
    settings = _read_settings(checkpoint) if checkpoint else {}
    sampling, ignored_settings = SamplingParams(), []
    for key, value in settings.items():
        if value is None:
            continue
        if key in FIELD_BY_KEY and (updated_sampling := _apply_setting(sampling, FIELD_BY_KEY[key], value)):
            sampling = updated_sampling
        elif key in FIELD_BY_KEY or value != UNSUPPORTED_SETTINGS.get(key, value):
            ignored_settings.append(f"{key}={value!r:.40}")
    # Most files omit do_sample, which only transformers reads as false.
    if settings.get("do_sample") is False:
        sampling = replace(sampling, temperature=0.0)
    return SamplingDefaults(sampling, ignored_settings)


def _read_settings(checkpoint: Checkpoint) -> Mapping[str, Any]:
    if checkpoint.format == "hf":
        return read_optional_json(checkpoint.path / GENERATION_CONFIG)
    # GGUF stores f32. Rounding recovers the decimal value, so that both formats of a model give the same settings.
    return {
        key.removeprefix(GGUF_PREFIX): float(f"{value:.6g}") if isinstance(value, float) else value
        for key, value in checkpoint.metadata.items()
        if key.startswith(GGUF_PREFIX)
    }


def _apply_setting(sampling: SamplingParams, field: str, value: Any) -> SamplingParams | None:
    """Return `sampling` with `field` set to `value`, or None if `value` is invalid."""
    if type(value) not in (int, float) or (field == "top_k" and value % 1 != 0):
        return None
    if field == "top_k":
        value = max(int(value), 0)  # llama.cpp and vLLM also write -1 for no limit
    try:
        return replace(sampling, **{field: value})
    except UserError:
        return None
