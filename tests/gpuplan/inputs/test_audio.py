"""Audio files decode to the model's rate, and damaged ones are rejected."""

import random
import tracemalloc

import av
import numpy as np
import pytest

from gpuplan.inputs.audio import decode_audio
from specs.support.errors import UserError
from tests.support.files.audio_files import CODECS, create_tone, encode_audio


def read_samples(source, **options):
    with decode_audio(source, 16000, **options) as recording:
        return recording.read_samples(0, recording.sample_count)


@pytest.mark.parametrize(
    ("extension", "rate", "channel_count"),
    [
        ("wav", 8000, 1),
        ("wav", 96000, 8),
        ("mp3", 44100, 2),
        ("m4a", 44100, 2),
        ("flac", 22050, 1),
        ("aiff", 16000, 2),
        ("aac", 32000, 1),
        ("ogg", 48000, 2),
        ("webm", 48000, 1),
    ],
)
def test_decodes_to_the_mean_of_the_channels_at_the_requested_rate(extension, rate, channel_count, tmp_path):
    channels = np.zeros((rate, channel_count), np.float32)
    channels[:, -1] = create_tone(1, rate)
    path = tmp_path / "concat:a b.bin"  # neither a protocol nor the extension matters
    path.write_bytes(encode_audio(channels, extension, rate))
    samples = read_samples(path)
    assert samples.dtype == np.float32 and 16000 <= len(samples) < 17000
    amplitudes = np.abs(np.fft.rfft(samples[4000:12000])) / 4000
    assert amplitudes.argmax() == 220 and amplitudes.max() == pytest.approx(0.5 / channel_count, rel=0.06)
    np.testing.assert_array_equal(read_samples(path.read_bytes()), samples)


@pytest.mark.parametrize("extension", ["wav", "mp3", "m4a", "flac", "aiff", "webm"])
@pytest.mark.parametrize("fraction", [0.002, 0.5, 0.8])
def test_rejects_truncated_files(extension, fraction):
    data = encode_audio(np.random.default_rng(0).uniform(-0.5, 0.5, 48000), extension)
    with pytest.raises(UserError, match="truncated"):
        read_samples(data[: int(fraction * len(data))])


def test_rejects_a_truncated_m4a_file_whose_index_comes_first(tmp_path):
    data = encode_audio(create_tone(3), "m4a", path=tmp_path / "a.m4a", movflags="faststart")
    with pytest.raises(UserError, match=r"truncated or corrupt: it has 1\.\d of 3\.0 seconds"):
        read_samples(data[: len(data) // 2])


@pytest.mark.parametrize("extension", ["mp3", "m4a", "flac", "ogg"])
def test_rejects_files_with_a_zeroed_byte_range(extension):
    data = encode_audio(np.random.default_rng(0).uniform(-0.5, 0.5, 4 * 16000), extension)
    third_length = len(data) // 3
    with pytest.raises(UserError, match="corrupt"):
        read_samples(data[:third_length] + bytes(third_length) + data[2 * third_length :])


def test_accepts_tags_that_are_not_utf8():
    data = encode_audio(create_tone(1))
    assert b"Lavf" in data and len(read_samples(data.replace(b"Lavf", b"Caf\xe9"))) == 16000


def test_accepts_files_with_no_reliable_length():
    piped_wav = bytearray(encode_audio(create_tone(1)))
    size_offset = piped_wav.index(b"data") + 4
    piped_wav[4:8] = piped_wav[size_offset : size_offset + 4] = (0x7FFFF000).to_bytes(4, "little")
    assert len(read_samples(piped_wav)) == 16000
    # FFmpeg extrapolates the length of an MP3 file without a header from its first frames, which are small here.
    mp3_parts = [
        encode_audio(create_tone(3, rate), "mp3", rate, codec_options={"b": bit_rate}, write_xing="0")
        for rate, bit_rate in ((32000, "32k"), (44100, "320k"))
    ]
    assert len(read_samples(b"".join(mp3_parts))) / 16000 == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "the audio is empty"),
        (b"RIFF$\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0\x80>\0\0\0}\0\0\2\0\x10\0data\0\0\0\0", "it has no samples"),
        (b"Dear diary,\n" * 100, "is not a wav, mp3"),
        (np.zeros(0), "it has no samples"),
        (np.zeros((100, 2)), r"vector of float samples at 16,000 Hz, got float64\[100, 2\]"),
        (np.zeros(100, np.int16), "got int16"),
        (np.array([0, np.nan]), "magnitude nan"),
        (np.array([0, -32768.0]), "magnitude 32768"),
        (encode_audio(create_tone(1, 100), rate=100), "must be from 1,000 to 768,000 Hz, got 100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejects_invalid_audio(source, message):
    with pytest.raises(UserError, match=message):
        read_samples(source)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encode_audio(create_tone(1), path=tmp_path / "private.wav")
    playlist = tmp_path / "upload.wav"
    playlist.write_text("ffconcat version 1.0\nfile private.wav\n")
    with av.open(str(playlist)) as container:  # FFmpeg's defaults follow it
        assert next(container.decode(audio=0)).samples
    for source in (playlist, playlist.read_bytes()):
        with pytest.raises(UserError, match="is not a wav"):
            read_samples(source)


def test_the_length_limit_applies_with_and_without_a_declared_length():
    data = encode_audio(create_tone(2), "flac")
    with pytest.raises(UserError, match="longer than the limit"):
        read_samples(data, max_seconds=1, raise_if_aborted=lambda: pytest.fail("a frame was decoded"))
    unknown_length = data[:22] + bytes(4) + data[26:]  # STREAMINFO's sample count
    with pytest.raises(UserError, match="longer than the limit"):
        read_samples(unknown_length, max_seconds=1)


def test_memory_does_not_grow_with_the_length(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuplan.inputs.audio.MAX_IN_MEMORY_BYTES", 1 << 16)
    encode_audio(np.zeros(60 * 16000), path=tmp_path / "long.wav")
    tracemalloc.start()
    with decode_audio(tmp_path / "long.wav", 16000) as recording:
        sample_count = recording.sample_count
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sample_count == 60 * 16000 and peak_bytes < sample_count


@pytest.mark.parametrize("extension", CODECS)
def test_damaged_files_decode_or_raise_a_user_error(extension, tmp_path):
    data, rng, error_count = encode_audio(create_tone(0.2), extension), random.Random(0), 0
    for _ in range(25):
        corrupt_data = bytearray(data)
        for _ in range(8):
            corrupt_data[rng.randrange(rng.choice([64, len(data)]))] = rng.choice([0, 127, 128, 255])
        (tmp_path / "damaged").write_bytes(corrupt_data)
        try:
            assert np.isfinite(read_samples(tmp_path / "damaged")).all()
        except UserError:
            error_count += 1
    assert error_count
