"""Compare Whisper large-v3-turbo with transformers in f16, on random f16 weights and 30 seconds of noise.

    python -m benchmarks.transcription
    python -m benchmarks.transcription --tiny --torch-device cpu     # to try it without CUDA

Both decode greedily, without speculation, for a fixed number of tokens. Each time is the median of synchronous calls.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

import gpuplan
from benchmarks.encoders import add_comparison_arguments, measure_median_ms
from benchmarks.support.encoder_checkpoints import ModelConfig
from benchmarks.support.whisper_checkpoints import TINY_CONFIG, TURBO_CONFIG, write_whisper_directory
from executors.interface import Array
from gpuplan.engine.request import Request
from gpuplan.inputs.audio import decode_audio
from gpuplan.support.token_lists import count_common_prefix
from gpuplan.tasks.transcription import TranscriptionOptions, run_isolated_request

SAMPLE_RATE = 16000
SAMPLES_PER_ENCODER_ROW = 320
TOKEN_COUNT = 128  # about that of 30 seconds of fast speech
TranscribeFunction = Callable[[Array, int], list[int]]  # from samples and a token count to that many token ids


class Timings(NamedTuple):
    encoder_ms: float
    first_token_ms: float
    total_ms: float
    token_ids: list[int]

    @property
    def tokens_per_second(self) -> float:
        return 1e3 * (len(self.token_ids) - 1) / (self.total_ms - self.first_token_ms)


def measure_transcription(
    transcribe: TranscribeFunction, run_encoder: Callable[[], object], samples: Array, token_count: int, seconds: float
) -> Timings:
    token_ids, rng = transcribe(samples, token_count), np.random.default_rng(1)

    def transcribe_new_audio(count: int) -> None:  # gpuplan caches the encoder's output for equal audio
        transcribe(np.append(rng.uniform(-0.1, 0.1, 1).astype(np.float32), samples[1:]), count)

    calls = run_encoder, partial(transcribe_new_audio, 1), partial(transcribe_new_audio, token_count)
    encoder_ms, first_token_ms, total_ms = (measure_median_ms(call, seconds) for call in calls)
    return Timings(encoder_ms, first_token_ms, total_ms, token_ids)


def measure_gpuplan(model: gpuplan.Model, samples: Array, token_count: int, seconds: float) -> Timings:
    params, encoder = model.transcriber.params, model.entry_points["encoder"]

    def transcribe(audio: Array, count: int) -> list[int]:
        def run_request(request: Request) -> list[int]:
            fixed_length_request = replace(request, max_tokens=count, stop_token_ids=())
            return [*run_isolated_request(model.engine, fixed_length_request), params.end_token]

        with decode_audio(audio, SAMPLE_RATE) as recording:
            transcript = model.transcriber.transcribe_recording(recording, TranscriptionOptions("en"), run_request)
        return list(transcript.segments[0].token_ids)

    window = model.to_device(np.pad(samples, (0, params.fft_size - params.hop_length)))

    def run_encoder() -> None:
        encoder.on_device(samples=window, frame_count=params.window_frames, recording_peak=0.0)
        encoder.wait()

    transcribe(samples, token_count)
    model.engine.wait_for_background_plans()
    return measure_transcription(transcribe, run_encoder, samples, token_count, seconds)


def measure_transformers(directory: Path, device: str, samples: Array, token_count: int, seconds: float) -> Timings:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(directory, dtype=torch.float16).to(device)
    extractor = transformers.WhisperFeatureExtractor(
        model.config.num_mel_bins, chunk_length=len(samples) // SAMPLE_RATE
    )
    # Random weights may give timestamps, after which `generate` would decode a second window.
    options = {"language": "en", "force_unique_generate_call": True}

    def extract_features(audio: Array) -> torch.Tensor:
        features = extractor(audio, sampling_rate=SAMPLE_RATE, return_tensors="pt", device=device).input_features
        return features.to(device, torch.float16)

    def transcribe(audio: Array, count: int) -> list[int]:
        token_ids = model.generate(extract_features(audio), min_new_tokens=count, max_new_tokens=count, **options)
        return list(token_ids[0, -count:].tolist())

    features = extract_features(samples)

    def run_encoder() -> None:
        model.model.encoder(features)
        torch.get_device_module(device).synchronize()

    with torch.inference_mode():
        return measure_transcription(transcribe, run_encoder, samples, token_count, seconds)


def format_table(timings: Timings, baseline: Timings) -> str:
    rows = {
        "Decode, tokens/s": (timings.tokens_per_second, baseline.tokens_per_second, 1),
        "Encoder, ms": (timings.encoder_ms, baseline.encoder_ms, -1),
        "First token, ms": (timings.first_token_ms, baseline.first_token_ms, -1),
        f"One window and {len(timings.token_ids)} tokens, ms": (timings.total_ms, baseline.total_ms, -1),
    }
    lines = [
        f"| {name} | {value:,.1f} | {baseline_value:,.1f} | {(value / baseline_value) ** exponent:.2f}x |"
        for name, (value, baseline_value, exponent) in rows.items()
    ]
    equal_count = count_common_prefix(timings.token_ids, baseline.token_ids)
    header = ["| | gpuplan | transformers | Speed-up |", "|---|--:|--:|--:|"]
    return "\n".join([*header, *lines, f"\nThe first {equal_count} tokens are equal."])


def create_noise(config: ModelConfig) -> Array:
    sample_count = config["max_source_positions"] * SAMPLES_PER_ENCODER_ROW
    return np.asarray(np.random.default_rng(0).uniform(-0.1, 0.1, sample_count), np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_comparison_arguments(parser)
    parser.add_argument("--directory", type=Path, help="where to keep the checkpoint")
    arguments = parser.parse_args()
    config = TINY_CONFIG if arguments.tiny else TURBO_CONFIG
    workload = create_noise(config), min(TOKEN_COUNT, config["max_target_positions"] // 2), arguments.seconds
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = write_whisper_directory(arguments.directory or Path(temporary_directory), config, dtype="float16")
        model = gpuplan.load(directory, device=arguments.device, speculate="off")
        adapter = model.executable_cache.require_device("this benchmark").gpu.adapter
        print(f"gpuplan on {adapter.name}, transformers {transformers.__version__} on {arguments.torch_device}")
        timings = measure_gpuplan(model, *workload)
        print(format_table(timings, measure_transformers(directory, arguments.torch_device, *workload)))


if __name__ == "__main__":
    main()
