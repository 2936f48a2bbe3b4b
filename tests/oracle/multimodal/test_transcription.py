"""Whisper against transformers: whisper-tiny on synthesized speech, and tiny random models on every format rule."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gpuplan
from benchmarks.support.whisper_checkpoints import TINY_CONFIG, write_whisper_directory
from gpuplan.inputs.audio import decode_audio
from gpuplan.tasks.transcription import TranscriptionOptions, run_isolated_request

WHISPER = "openai/whisper-tiny"
PROSE = (Path(__file__).parents[1] / "prose.txt").read_text(encoding="utf-8")


def extract_features(extractor, samples):
    options = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
    return extractor(samples, sampling_rate=16000, return_tensors="pt", **options).input_features


def generate_segments(reference, features, **options):
    """Return transformers' tokens by segment, without the opening timestamp of an incomplete one that follows."""
    first_timestamp = reference.generation_config.no_timestamps_token_id + 1
    segments = reference.generate(features, return_timestamps=True, return_segments=True, **options)["segments"][0]
    token_lists = [segment["tokens"].tolist() for segment in segments]
    return [ids[:-1] if len(ids) > 1 and min(ids[-2:]) >= first_timestamp else ids for ids in token_lists]


def transcribe_segments(model, audio, **options):
    return [segment["tokens"] for segment in json.loads(model.transcribe(audio, format="json", **options))["segments"]]


def test_whisper_tiny_matches_transformers_on_speech():
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    text = PROSE.partition("\n")[0]
    wav = subprocess.run(["espeak-ng", "--stdout", "-s", "135", text], capture_output=True, check=True).stdout
    with decode_audio(wav, 16000) as recording:
        samples = recording.read_samples(0, recording.sample_count)
    features = extract_features(transformers.WhisperFeatureExtractor.from_pretrained(WHISPER), samples)
    model = gpuplan.load(WHISPER, device="numpy", precision="exact")  # llvmpipe takes half a minute per window
    assert recording.seconds > 30 and transcribe_segments(model, wav) == generate_segments(reference, features)


@pytest.mark.parametrize("is_multilingual", [True, False])
def test_random_whisper_matches_transformers(tmp_path, device, is_multilingual):
    write_whisper_directory(tmp_path, TINY_CONFIG, is_multilingual=is_multilingual)
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path)
    extractor = transformers.WhisperFeatureExtractor(TINY_CONFIG["num_mel_bins"], chunk_length=1)
    model = gpuplan.load(tmp_path, device=device if is_multilingual else "numpy", precision="exact", speculate="off")
    rng = np.random.default_rng(0)
    # The first second is silent relative to the peak in the last, which sets the floor of every window.
    samples = rng.uniform(-1, 1, 45_678).astype(np.float32) * np.logspace(-5, 0, 45_678, dtype=np.float32)
    features, task = extract_features(extractor, samples), {"task": "transcribe"} if is_multilingual else {}
    assert transcribe_segments(model, samples) == generate_segments(reference, features, **task)
    prompt_ids = torch.tensor([reference.generation_config.prev_sot_token_id, *model.tokenizer.encode(" abc")])
    language = {"language": "de"} if is_multilingual else {}
    expected = generate_segments(reference, features, prompt_ids=prompt_ids, **language)
    assert transcribe_segments(model, samples, prompt="abc", **language) == expected


def test_a_short_clip_without_timestamps_matches_transformers(tmp_path):
    write_whisper_directory(tmp_path, TINY_CONFIG)
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 9876).astype(np.float32)
    extractor = transformers.WhisperFeatureExtractor(TINY_CONFIG["num_mel_bins"], chunk_length=1)
    expected_ids = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path).generate(
        extract_features(extractor, samples), language="fr", max_new_tokens=20, force_unique_generate_call=True
    )
    model, sequences = gpuplan.load(tmp_path, device="numpy", precision="exact"), []

    def run_request(request):
        sequences.append(
            [*request.prompt_token_ids, *run_isolated_request(model.engine, replace(request, max_tokens=20))]
        )
        return [model.transcriber.params.end_token]

    with decode_audio(samples, 16000) as recording:
        model.transcriber.transcribe_recording(recording, TranscriptionOptions("fr"), run_request)
    assert sequences == expected_ids.tolist()
