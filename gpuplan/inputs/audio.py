"""Decodes audio to mono samples at a model's rate, in chunks, so that memory use does not depend on its length."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, groupby
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from executors.interface import Array
from specs.support.errors import UserError

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

MAX_AUDIO_SECONDS = 24 * 3600
SAMPLE_RATES = range(1000, 768_001)
MAX_AMPLITUDE = 64  # full scale is 1; this admits clipping, but not integer samples that were cast to float
MAX_MISSING_SECONDS = 0.25  # codec delays and trailing tags account for less
MIN_PLACEHOLDER_WAV_BYTES = 0x7FFF0000  # a program that writes to a pipe declares about 2 or 4 GiB
ARRAY_CHUNK_SIZE = 1 << 20
SAMPLE_BYTES = 4
MAX_IN_MEMORY_BYTES = 4 << 20
UNNAMED_SOURCE = "the audio"
# Other demuxers, such as those of playlists, open the paths and URLs that a file names.
FFMPEG_OPTIONS = {"format_whitelist": "wav,w64,aiff,caf,mp3,aac,mov,flac,ogg,matroska", "protocol_whitelist": "none"}


class AudioFile(NamedTuple):
    name: str  # for error messages
    file: BinaryIO  # must be seekable


class _SampleStream(NamedTuple):
    name: str
    chunks: Iterator[Array]
    estimated_seconds: float  # 0 if unknown


class Recording:
    """All samples of some audio, in a temporary file if they are many."""

    def __init__(self, file: IO[bytes], sample_rate: int) -> None:
        self.sample_count = file.tell() // SAMPLE_BYTES
        self.seconds = self.sample_count / sample_rate
        self._file = file

    def read_samples(self, start: int, stop: int) -> Array:
        """Return the samples from `start` up to `stop`, with zeros after the end."""
        self._file.seek(start * SAMPLE_BYTES)
        samples = np.frombuffer(self._file.read((stop - start) * SAMPLE_BYTES), np.float32)
        return np.pad(samples, (0, stop - start - len(samples)))


AudioSource = str | os.PathLike[str] | bytes | Array | AudioFile


@contextmanager
def decode_audio(
    source: AudioSource,
    sample_rate: int,
    max_seconds: float = MAX_AUDIO_SECONDS,
    raise_if_aborted: Callable[[], None] = lambda: None,
) -> Iterator[Recording]:
    """Decode and validate all of `source`: a path, the bytes of a file, or a vector of samples at `sample_rate`."""
    with SpooledTemporaryFile(MAX_IN_MEMORY_BYTES) as sample_file:
        with ExitStack() as stack:
            name, chunks, estimated_seconds = _open_source(source, sample_rate, stack)
            _validate_duration(name, estimated_seconds, max_seconds)
            for chunk in chunks:
                raise_if_aborted()
                _validate_duration(name, (sample_file.tell() / SAMPLE_BYTES + len(chunk)) / sample_rate, max_seconds)
                if not (amplitude := np.abs(chunk).max(initial=0)) <= MAX_AMPLITUDE:
                    raise UserError(f"{name} has a sample of magnitude {amplitude:g}; scale it to the range -1 to 1")
                sample_file.write(chunk.astype(np.float32).tobytes())
        if not sample_file.tell():
            raise UserError(f"{name} is empty: it has no samples")
        yield Recording(sample_file, sample_rate)


def _open_source(source: AudioSource, sample_rate: int, stack: ExitStack) -> _SampleStream:
    if isinstance(source, str | os.PathLike):
        file = stack.enter_context(Path(source).expanduser().open("rb"))
        source = AudioFile(str(source), file if file.seekable() else io.BytesIO(file.read()))
    elif isinstance(source, bytes | bytearray | memoryview):
        source = AudioFile(UNNAMED_SOURCE, io.BytesIO(source))
    if isinstance(source, AudioFile):
        return _decode_file(source, sample_rate, stack)
    return _split_array(np.asarray(source), sample_rate)


def _split_array(samples: Array, sample_rate: int) -> _SampleStream:
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise UserError(
            f"audio must be a path, a file's bytes, or a vector of float samples at {sample_rate:,} Hz, "
            f"got {samples.dtype}{list(samples.shape)}"
        )
    chunks = (samples[start : start + ARRAY_CHUNK_SIZE] for start in range(0, len(samples), ARRAY_CHUNK_SIZE))
    return _SampleStream(UNNAMED_SOURCE, chunks, len(samples) / sample_rate)


def _validate_duration(name: str, seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise UserError(f"{name} is longer than the limit of {max_seconds / 3600:g} hours; split it")


def _decode_file(source: AudioFile, sample_rate: int, stack: ExitStack) -> _SampleStream:
    try:
        import av
    except ImportError:
        raise UserError("reading an audio file requires PyAV: pip install 'gpuplan[audio]'") from None
    _validate_file_size(source)
    with _translate_errors(f"{source.name} is truncated, or is not a wav, mp3, m4a, flac, ogg or webm file"):
        container = av.open(source.file, "r", container_options=FFMPEG_OPTIONS)
    stack.enter_context(container)
    if not container.streams.audio:
        raise UserError(f"{source.name} has no audio stream")
    chunks = _resample_frames(source.name, _decode_frames(source.name, container), sample_rate)
    return _SampleStream(source.name, chunks, (container.duration or 0) / av.time_base)


@contextmanager
def _translate_errors(message: str) -> Iterator[None]:
    import av

    try:
        yield
    except (av.FFmpegError, OSError, ValueError):  # the last two come from a seek to an invalid offset
        raise UserError(message) from None


def _validate_file_size(source: AudioFile) -> None:
    """Reject an empty file, and a truncated WAV file, whose declared length FFmpeg replaces by the actual one."""
    byte_count = source.file.seek(0, os.SEEK_END)
    source.file.seek(0)
    header = source.file.read(8)
    source.file.seek(0)
    if not byte_count:
        raise UserError(f"{source.name} is empty")
    declared_count = int.from_bytes(header[4:], "little")
    if header[:4] == b"RIFF" and byte_count < declared_count < MIN_PLACEHOLDER_WAV_BYTES:
        raise UserError(f"{source.name} is truncated: it has {byte_count:,} of {declared_count + 8:,} bytes")


def _get_declared_seconds(container: InputContainer) -> float:
    """Return the duration that the file states for its first audio stream, or 0 if FFmpeg only estimates one."""
    import av

    stream, format_name = container.streams.audio[0], container.format.name
    if format_name == "aac" or (format_name == "mp3" and not stream.start_time):  # only an MP3 header sets start_time
        return 0
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


def _decode_frames(name: str, container: InputContainer) -> Iterator[av.AudioFrame]:
    import av

    declared_seconds, end_seconds, skipped_seconds = _get_declared_seconds(container), 0.0, 0.0
    allows_gaps = container.format.name.startswith(("mov", "matroska"))  # elsewhere, a gap means lost data
    for packet in container.demux(audio=0):
        packet_seconds = float((packet.duration or 0) * (packet.time_base or 0))
        if allows_gaps and packet.pts is not None:
            end_seconds = max(end_seconds, float(packet.pts * packet.time_base))
        end_seconds += packet_seconds
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            skipped_seconds += packet_seconds
        if skipped_seconds > MAX_MISSING_SECONDS:
            raise UserError(f"{name} is truncated or corrupt at {end_seconds:.1f} seconds")
    if end_seconds + MAX_MISSING_SECONDS < declared_seconds:
        raise UserError(f"{name} is truncated or corrupt: it has {end_seconds:.1f} of {declared_seconds:.1f} seconds")


def _resample_frames(name: str, frames: Iterator[av.AudioFrame], sample_rate: int) -> Iterator[Array]:
    """Yield the mean of the channels. The format may change within a stream, as in concatenated MP3 files."""
    import av

    with _translate_errors(f"{name} is truncated or corrupt, or has an unsupported codec"):
        for (rate, *_), group in groupby(frames, lambda frame: (frame.rate, frame.layout.name, frame.format.name)):
            if rate not in SAMPLE_RATES:
                rate_range = f"from {SAMPLE_RATES[0]:,} to {SAMPLE_RATES[-1]:,} Hz"
                raise UserError(f"the sample rate of {name} must be {rate_range}, got {rate:,}")
            resampler = av.AudioResampler("flt", rate=sample_rate)
            for frame in chain(group, [None]):  # None flushes the resampler
                for resampled in resampler.resample(frame):
                    yield resampled.to_ndarray().reshape(resampled.samples, -1).mean(axis=1)
