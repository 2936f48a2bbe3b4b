"""Transcription with a tiny random Whisper, whose window is 1 second. tests/oracle compares it with transformers."""

import http.client
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import openai
import pytest

import gpuplan
from benchmarks.support.whisper_checkpoints import TINY_CONFIG, write_whisper_directory
from gpuplan.engine.core import EngineCore
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.inputs.audio import decode_audio
from gpuplan.tasks.transcription import TranscriptionOptions, run_isolated_request
from gpuplan.text.transcripts import Segment, Transcript, format_srt, format_vtt
from specs.binding.model_registry import MODEL_SPECS_DIRECTORY
from tests.support.files.audio_files import create_tone, encode_audio
from tests.support.stub_models import load_stub_model, request_chat_completion, run_test_server, wait_until

LONG_AUDIO = np.concatenate([create_tone(0.4, frequency=frequency) for frequency in (300, 2000, 5000)])
WAV = encode_audio(LONG_AUDIO)
CONFIG = {**TINY_CONFIG, "encoder_layers": 1, "max_target_positions": 16}
TEXT_TOKEN = 256  # " 256"


@pytest.fixture(scope="module")
def whisper_directory(tmp_path_factory):
    return write_whisper_directory(tmp_path_factory.mktemp("whisper"), CONFIG)


@pytest.fixture(scope="module")
def model(whisper_directory):
    return gpuplan.load(whisper_directory, device="numpy", speculate="off")


@pytest.fixture(scope="module")
def client(whisper_directory):
    with run_test_server(
        gpuplan.load(whisper_directory, device="numpy", speculate="off"), max_sequence_count=4
    ) as client:
        yield client


def transcribe_scripted_windows(model, seconds, outputs, **options):
    """Return the segments if the windows generate `outputs`, in which a float is a timestamp, and the requests."""
    params, requests, progress = model.transcriber.params, [], []
    named_ids = {"text": TEXT_TOKEN, "end": params.end_token}

    def run_request(request):
        requests.append(request)
        return [named_ids.get(item) or params.first_timestamp_token + round(50 * item) for item in outputs.pop(0)]

    with decode_audio(create_tone(seconds), 16000) as recording:
        transcript = model.transcriber.transcribe_recording(
            recording, TranscriptionOptions("en", **options), run_request, progress.append
        )
    assert not outputs and (seconds <= 1 or sum(progress) == int(seconds))
    return [segment[:3] for segment in transcript.segments], requests


def test_each_window_resumes_after_the_last_complete_segment(model):
    segments, requests = transcribe_scripted_windows(
        model,
        3.1,
        [
            [0.0, "text", 0.2, 0.3, "text", 0.6, 0.7, "text", "text"],  # the context is full
            [0.0, "text", 0.5, 0.5, "text", 0.8, "end"],  # silence follows
            [0.02, "text", "end"],
            [0.0, "text", 0.9, 0.9, "end"],  # past the end of the audio
        ],
    )
    expected_times = [(0, 0.2), (0.3, 0.6), (0.6, 1.1), (1.1, 1.4), (1.62, 2.6), (2.6, 3.1)]
    assert segments == [(*times, " 256") for times in expected_times]
    assert [request.encoder_inputs[0].arrays["frame_count"] for request in requests] == [310, 250, 150, 50]


def test_a_clip_that_fills_the_context_is_decoded_again_with_timestamps(model):
    segments, requests = transcribe_scripted_windows(
        model, 0.9, [["text"] * 3, [0.0, "text", 0.4, 0.4, "text"], [0.0, "text", 0.5, "end"]]
    )
    assert segments == [(0, 0.4, " 256"), (0.4, 0.9, " 256")]
    no_timestamps_token = model.transcriber.params.no_timestamps_token
    assert [request.prompt_token_ids[-1] == no_timestamps_token for request in requests] == [True, False, False]


def test_timestamp_rules_need_no_host_sampling_and_survive_an_int8_cache(whisper_directory, monkeypatch, tmp_path):
    monkeypatch.setattr(ModelRunner, "submit_sampling", None)
    spec_path = shutil.copy(MODEL_SPECS_DIRECTORY / "whisper.yaml", tmp_path)  # a copy is validated like a user's spec
    model = gpuplan.load(whisper_directory, spec_path, device="numpy", cache_type="int8")
    traits = model.runner.sizing.traits
    assert not (traits.has_checks or traits.is_recurrent)  # either would prevent multi-step submission
    transcriber, windows = model.transcriber, []

    def run_request(request):
        windows.append(list(run_isolated_request(model.engine, request)))
        return windows[-1]

    with decode_audio(LONG_AUDIO, 16000) as recording:
        transcriber.transcribe_recording(recording, TranscriptionOptions("en"), run_request)
    first_timestamp = transcriber.params.first_timestamp_token
    for token_ids in windows:
        kinds = "".join("T" if token_id >= first_timestamp else "x" for token_id in token_ids)
        timestamps = [token_id for token_id in token_ids if token_id >= first_timestamp]
        assert re.fullmatch("(Tx+T)+T?x*", kinds) and timestamps == sorted(timestamps)


def test_path_bytes_and_array_give_the_same_transcript(model, tmp_path):
    (tmp_path / "a.wav").write_bytes(WAV)
    with decode_audio(WAV, 16000) as recording:
        samples = recording.read_samples(0, recording.sample_count)
    assert model.transcribe(tmp_path / "a.wav") == model.transcribe(WAV) == model.transcribe(samples) != ""
    assert isinstance(model.transcribe(samples[:1]), str)


def test_rejects_invalid_options_and_models(model, tmp_path):
    english_model = gpuplan.load(write_whisper_directory(tmp_path / "en", TINY_CONFIG, is_multilingual=False))
    for call, message in [
        (lambda: model.transcribe(WAV, language="German"), "language must be one of de, en, fr, got 'German'"),
        (lambda: english_model.transcribe(WAV, language="de"), "language must be one of en, got 'de'"),
        (lambda: model.transcribe(WAV, prompt="x" * 7), "the prompt has 8 tokens, but the limit is 7"),
        (lambda: model.transcribe(WAV, format="doc"), "format must be one of text, json, srt, vtt"),
        (lambda: list(model.generate("Hello")), "transcribe"),
        (lambda: load_stub_model(tmp_path).transcribe(WAV), "is not a speech model"),
    ]:
        with pytest.raises(gpuplan.UserError, match=message):
            call()


def test_subtitle_formats_escape_segment_text():
    segments = [Segment(0, 1.5, " a <b>\n\n--> c", []), Segment(2, 3, " ", []), Segment(3599.9996, 3725.04, "d", [])]
    transcript = Transcript("", "en", 4000, segments)
    assert format_srt(transcript) == (
        "1\n00:00:00,000 --> 00:00:01,500\na <b> → c\n\n2\n01:00:00,000 --> 01:02:05,040\nd\n"
    )
    assert format_vtt(transcript) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na &lt;b&gt; --&gt; c\n\n01:00:00.000 --> 01:02:05.040\nd\n"
    )


def test_command_writes_a_file_and_keeps_the_output_after_an_error(run_cli, whisper_directory, model, tmp_path):
    (tmp_path / "a.wav").write_bytes(WAV)
    arguments = "transcribe", whisper_directory, tmp_path / "a.wav", "--device", "numpy"
    transcript = json.loads(model.transcribe(WAV, format="json"))
    assert run_cli(*arguments) == (0, transcript["text"] + "\n", f"Detected language: {transcript['language']}\n")
    assert run_cli(*arguments, "--language", "de", "-o", tmp_path / "a.srt") == (0, "", "")
    (tmp_path / "a.wav").write_bytes(WAV[:5000])
    status, _, errors = run_cli(*arguments, "-o", tmp_path / "a.srt")
    assert status == 2 and "a.wav is truncated" in errors
    assert (tmp_path / "a.srt").read_text("utf-8") == model.transcribe(WAV, language="de", format="srt")


def test_endpoint_matches_transcribe_through_the_openai_client(client, model):
    def request_transcription(**fields):
        return client.audio.transcriptions.create(model="whisper-1", file=("a.wav", WAV), **fields)

    assert (
        request_transcription(temperature=0).text
        == request_transcription(response_format="text")
        == model.transcribe(WAV)
    )
    expected = model.transcribe(WAV, language="fr", prompt="ab", format="vtt")
    assert request_transcription(response_format="vtt", language="fr", prompt="ab") == expected
    verbose = request_transcription(response_format="verbose_json", timestamp_granularities=["segment"])
    assert verbose.duration == 1.2 and verbose.to_dict() == json.loads(model.transcribe(WAV, format="json"))


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"file": b""}, 400, "the file is empty"),
        ({"file": WAV[:5000]}, 400, "the file is truncated"),
        ({"file": WAV + bytes(1 << 17)}, 413, "exceeds the limit"),
        ({"file": encode_audio(create_tone(4, 8000), rate=8000)}, 400, "longer than the limit"),
        ({"language": "xx"}, 400, "language must be one of"),
        ({"timestamp_granularities": ["word", "segment"]}, 400, "timestamp_granularities"),
        ({"stream": True}, 400, "stream is not supported"),
    ],
)
def test_endpoint_rejects_invalid_requests(client, monkeypatch, fields, status, message):
    monkeypatch.setattr("gpuplan.server.protocols.transcriptions.MAX_UPLOAD_BYTES", 1 << 17)
    monkeypatch.setattr("gpuplan.server.transcription_service.MAX_UPLOAD_SECONDS", 3)
    with pytest.raises(openai.APIStatusError, match=message) as error_info:
        client.audio.transcriptions.create(**{"model": "any", "file": WAV, **fields})
    assert error_info.value.status_code == status


def test_endpoints_reject_the_wrong_kind_of_model(client, tmp_path):
    with pytest.raises(openai.BadRequestError, match="is a speech model, but this endpoint requires a language model"):
        request_chat_completion(client)
    with run_test_server(load_stub_model(tmp_path)) as text_client, pytest.raises(openai.BadRequestError) as error_info:
        text_client.audio.transcriptions.create(model="any", file=WAV)
    assert "requires a speech model" in error_info.value.message


def test_unfinished_upload_counts_against_the_queue_limit(client, monkeypatch):
    service = client.server.service
    monkeypatch.setattr(service, "_max_open_count", 1)
    with closing(HTTPConnection("127.0.0.1", client.port)) as connection:
        headers = {"Content-Type": "multipart/form-data; boundary=b", "Content-Length": "1000"}
        connection.request("POST", "/v1/audio/transcriptions", headers=headers)
        wait_until(lambda: service._open_request_count)
        with pytest.raises(openai.RateLimitError):
            client.audio.transcriptions.create(model="any", file=WAV)
    wait_until(lambda: not service._open_request_count)


def test_concurrent_requests_share_steps_and_keep_their_own_audio(client, model, monkeypatch):
    files = [encode_audio(create_tone(0.9, frequency=frequency)) for frequency in (200, 1500, 6000)]
    expected = [model.transcribe(file, language="en") for file in files]
    engine, run_step, submit_forward = client.server.service.engine, EngineCore.step, ModelRunner.submit_forward
    batch_sizes = []

    def run_step_when_all_are_queued(self, *arguments):
        wait_until(lambda: batch_sizes or engine.waiting_count == len(files))
        return run_step(self, *arguments)

    def record_submission(self, plan, steps, *arguments):
        batch_sizes.append(len(steps[0]))
        return submit_forward(self, plan, steps, *arguments)

    monkeypatch.setattr(EngineCore, "step", run_step_when_all_are_queued)
    monkeypatch.setattr(ModelRunner, "submit_forward", record_submission)
    with ThreadPoolExecutor(len(files)) as pool:
        texts = pool.map(
            lambda file: client.audio.transcriptions.create(model="", file=file, language="en").text, files
        )
    assert list(texts) == expected and len(set(expected)) > 1
    assert max(batch_sizes) == len(files)


def test_a_disconnect_cancels_the_request(client, monkeypatch):
    engine, run_step, handles = client.server.service.engine, EngineCore.step, []
    add_request = engine.add_request

    def record_and_add(*arguments):
        handles.append(add_request(*arguments))
        return handles[-1]

    def run_step_when_all_are_queued(self, *arguments):
        wait_until(lambda: handles and handles[0].is_cancelled)
        return run_step(self, *arguments)

    monkeypatch.setattr(engine, "add_request", record_and_add)
    monkeypatch.setattr(EngineCore, "step", run_step_when_all_are_queued)
    body = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%b\r\n--b--\r\n' % WAV
    with closing(http.client.HTTPConnection("127.0.0.1", client.port)) as connection:
        connection.request(
            "POST", "/v1/audio/transcriptions", body, {"Content-Type": "multipart/form-data; boundary=b"}
        )
        wait_until(lambda: handles)
    wait_until(lambda: not any(client.server.service.get_load().values()))
    assert len(handles) == 1 and handles[0].is_cancelled
