"""Speech recognition: decodes a recording window by window. Each window starts after the last complete segment."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from executors.interface import Array
from executors.reference.interpreter import ReferenceInterpreter
from gpuplan.engine.core import EngineCore
from gpuplan.engine.encoder_runner import EncoderRunner
from gpuplan.engine.request import EncoderInput, Request
from gpuplan.inputs.audio import Recording
from gpuplan.support.console import ProgressCallback
from gpuplan.tasks.generation import stream_token_ids
from gpuplan.text.tokenizer import Tokenizer
from gpuplan.text.transcripts import Segment, Transcript
from specs.binding.binder import bind_spec, read_param
from specs.checkpoints.checkpoint import Checkpoint
from specs.ir.sampling import SamplingParams
from specs.parser.linker import select_entry_point
from specs.parser.syntax_tree import PEAK_POWER_ENTRY_POINT, Spec
from specs.support.errors import UserError

ENGLISH = "en"
RequestRunner = Callable[[Request], Iterable[int]]  # returns the token ids that a request generates


@dataclass(frozen=True)
class SpeechParams:
    """The params that a speech model's spec must define."""

    sample_rate: int
    fft_size: int
    hop_length: int
    window_frames: int
    frames_per_timestamp: int
    is_multilingual: int
    start_token: int
    end_token: int
    transcribe_token: int
    previous_text_token: int
    no_timestamps_token: int

    @property
    def first_timestamp_token(self) -> int:
        return self.no_timestamps_token + 1


class TranscriptionOptions(NamedTuple):
    language: str | None = None  # None detects it in the first window
    prompt: str = ""  # text that precedes every window, to suggest spellings and style
    needs_timestamps: bool = False
    temperature: float = 0


class WindowSegment(NamedTuple):
    start_frame: int  # relative to the window
    end_frame: int
    token_ids: Sequence[int]


class Transcriber:
    """Construct it under `RUNTIME_LOCK`. Its methods do not need that lock, which a busy engine rarely releases."""

    def __init__(
        self, spec: Spec, checkpoint: Checkpoint, tokenizer: Tokenizer, encoder: EncoderRunner, context_length: int
    ) -> None:
        params = {field.name: read_param(spec, checkpoint, field.name) for field in fields(SpeechParams)}
        for name, value in params.items():
            if not isinstance(value, int):
                raise UserError(f"{spec.path}: the param {name} must be an integer, got {value!r}")
        self.params = SpeechParams(**params)
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._max_prompt_length = context_length // 2 - 1
        self._peak_graph = bind_spec(select_entry_point(spec, PEAK_POWER_ENTRY_POINT), checkpoint, {})
        self._language_tokens = {
            match[1]: token_id
            for name, token_id in tokenizer.special_token_ids.items()
            if (match := re.fullmatch(r"<\|([a-z]{2,3})\|>", name))
        }

    def validate_options(self, options: TranscriptionOptions) -> None:
        languages = sorted(self._language_tokens) if self.params.is_multilingual else [ENGLISH]
        if options.language not in (None, *languages):
            raise UserError(f"language must be one of {', '.join(languages)}, got {options.language!r:.40}")
        self._encode_prompt(options.prompt)

    def transcribe_recording(
        self,
        recording: Recording,
        options: TranscriptionOptions,
        run_request: RequestRunner,
        report_progress: ProgressCallback = lambda _: None,
    ) -> Transcript:
        """`report_progress` receives the increase in transcribed seconds after each window. It may raise, to abort."""
        self.validate_options(options)
        params, frame_count = self.params, max(1, recording.sample_count // self.params.hop_length)
        frame_rate, is_single_window = params.sample_rate / params.hop_length, frame_count <= params.window_frames
        get_peak = cache(partial(self._find_peak_power, recording, frame_count, report_progress))

        def create_input(start_frame: int) -> EncoderInput:
            peak = 0 if is_single_window and not start_frame else get_peak()
            arrays = self._read_window(recording, start_frame)
            return self._encoder.create_input({**arrays, "recording_peak": np.array(peak, np.float32)})

        def create_segment(start_frame: int, segment: WindowSegment) -> Segment:
            start, end = (round(min((start_frame + frame) / frame_rate, recording.seconds), 3) for frame in segment[:2])
            return Segment(start, end, self._decode_text(segment.token_ids), segment.token_ids)

        language = options.language or self._detect_language(create_input(0), run_request)
        task_ids = [self._language_tokens[language], params.transcribe_token] if params.is_multilingual else []
        prompt_ids = [*self._encode_prompt(options.prompt), params.start_token, *task_ids]
        generate_tokens = partial(self._generate_tokens, run_request, options.temperature)
        segments, start_frame = list[Segment](), 0
        if is_single_window and not options.needs_timestamps:
            token_ids = generate_tokens([*prompt_ids, params.no_timestamps_token], create_input(0))
            if token_ids[-1] == params.end_token:  # otherwise the context is full, and only timestamps can resume
                segments, start_frame = [create_segment(0, WindowSegment(0, frame_count, token_ids[:-1]))], frame_count
        while start_frame < frame_count:
            token_ids = generate_tokens(prompt_ids, create_input(start_frame))
            window_segments, consumed_count = split_segments(token_ids, params)
            segments += [create_segment(start_frame, segment) for segment in window_segments]
            previous_frame, start_frame = start_frame, min(start_frame + consumed_count, frame_count)
            report_progress(int(start_frame / frame_rate) - int(previous_frame / frame_rate))
        text = self._decode_text(token_id for segment in segments for token_id in segment.token_ids)
        return Transcript(text.strip(), language, round(recording.seconds, 3), segments)

    def _encode_prompt(self, prompt: str) -> list[int]:
        if not prompt.strip():
            return []
        token_ids = self._tokenizer.encode(f" {prompt.strip()}")
        if len(token_ids) > self._max_prompt_length:
            raise UserError(f"the prompt has {len(token_ids):,} tokens, but the limit is {self._max_prompt_length:,}")
        return [self.params.previous_text_token, *token_ids]

    def _decode_text(self, token_ids: Iterable[int]) -> str:
        return self._tokenizer.decode(token_id for token_id in token_ids if token_id < self.params.end_token)

    def _read_window(self, recording: Recording, start_frame: int) -> dict[str, Array]:
        """Return the samples of a window's centred frames. A short recording is first extended with silence."""
        params = self.params
        sample_count = max(recording.sample_count, params.window_frames * params.hop_length)
        start = start_frame * params.hop_length - params.fft_size // 2
        stop = start + (params.window_frames - 1) * params.hop_length + params.fft_size
        samples = recording.read_samples(max(start, 0), min(stop, sample_count))
        return {
            "samples": np.pad(samples, (max(-start, 0), max(stop - sample_count, 0)), "reflect"),
            "frame_count": np.array(sample_count // params.hop_length - start_frame, np.int32),
        }

    def _find_peak_power(self, recording: Recording, frame_count: int, report_progress: ProgressCallback) -> float:
        """Return the peak of the whole spectrogram, relative to which every window is normalized."""
        graph, interpreter, peak = self._peak_graph, ReferenceInterpreter(), 0.0
        for start_frame in range(0, frame_count, self.params.window_frames):
            report_progress(0)
            inputs = {graph.inputs[name]: array for name, array in self._read_window(recording, start_frame).items()}
            peak = max(peak, float(interpreter.evaluate_nodes([graph.outputs["peak"]], inputs)[0]))
        return peak

    def _detect_language(self, window: EncoderInput, run_request: RequestRunner) -> str:
        if not self.params.is_multilingual:
            return ENGLISH
        (token_id,) = run_request(Request([self.params.start_token], 1, SamplingParams(0), encoder_inputs=(window,)))
        for language, language_token in self._language_tokens.items():
            if language_token == token_id:
                return language
        raise UserError(f"the tokenizer lacks the language token {token_id}; download tokenizer.json again")

    def _generate_tokens(
        self, run_request: RequestRunner, temperature: float, prompt_ids: list[int], window: EncoderInput
    ) -> list[int]:
        sampling, stop_ids = SamplingParams(temperature, top_k=0, top_p=1, min_p=0), (self.params.end_token,)
        return list(
            run_request(Request(prompt_ids, None, sampling, secrets.randbits(31), stop_ids, encoder_inputs=(window,)))
        )


def run_isolated_request(engine: EngineCore, request: Request) -> Iterable[int]:
    """Run `request` on the calling thread, in steps of its own, so that other requests cannot change its tokens."""
    is_greedy = request.sampling_params.temperature == 0
    return stream_token_ids(engine, replace(request, is_batch_invariant=True, is_reproducible=is_greedy))


def split_segments(token_ids: Sequence[int], params: SpeechParams) -> tuple[list[WindowSegment], int]:
    """Return the complete segments among a window's tokens, and the number of frames that they account for.

    Two adjacent timestamps separate segments. A single one at the end means that no speech follows in the window.
    """
    token_ids = [token_id for token_id in token_ids if token_id != params.end_token]
    frames = {
        index: (token_id - params.first_timestamp_token) * params.frames_per_timestamp
        for index, token_id in enumerate(token_ids)
        if token_id >= params.first_timestamp_token
    }
    boundaries, last_index = [index for index in frames if index - 1 in frames], len(token_ids) - 1
    if not boundaries:
        end_frame = frames[last_index] if last_index > 0 and last_index in frames else params.window_frames
        return [WindowSegment(frames.get(0, 0), end_frame, token_ids)], params.window_frames
    is_complete = last_index in frames and last_index - 1 not in frames
    segments = [
        WindowSegment(frames.get(start, 0), frames[stop - 1], token_ids[start:stop])
        for start, stop in pairwise([0, *boundaries, *[len(token_ids)] * is_complete])
    ]
    return segments, params.window_frames if is_complete else max(1, segments[-1].end_frame)
