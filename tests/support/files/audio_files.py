"""Encodes samples as audio files."""

import io

import av
import numpy as np

CODECS = {
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "m4a": ("ipod", "aac"),
    "flac": ("flac", "flac"),
    "aiff": ("aiff", "pcm_s16be"),
    "aac": ("adts", "aac"),
    "ogg": ("ogg", "libopus"),
    "webm": ("webm", "libopus"),
}


def create_tone(seconds, rate=16000, frequency=440):
    return (0.5 * np.sin(2 * np.pi * frequency * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def encode_audio(samples, extension="wav", rate=16000, path=None, codec_options=None, **container_options):
    """Return a file of `samples`, which are [frames] or [frames, channels]."""
    container_format, codec = CODECS[extension]
    samples, buffer = samples.reshape(len(samples), -1), io.BytesIO()
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[samples.shape[1]]
    with av.open(str(path) if path else buffer, "w", container_format, container_options) as container:
        stream = container.add_stream(codec, rate, codec_options, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1).astype(np.float32), "flt", layout)
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path.read_bytes() if path else buffer.getvalue()
