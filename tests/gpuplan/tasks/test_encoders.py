"""`embed` and `classify`, on tiny random models. tests/oracle compares the real ones with transformers."""

import io
import json
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import gpuplan
from benchmarks.support.encoder_checkpoints import TINY_CONFIGS, write_model_directory
from gpuplan import UserError
from gpuplan.api import check_workloads, plan_check
from gpuplan.inputs.image_files import read_image
from gpuplan.tasks.text_batches import batch_by_length
from specs.binding.encoder_validation import is_batch_invariant
from specs.parser.syntax_tree import MODEL_SPECS_DIRECTORY, PARTS_DIRECTORY
from tests.gpuplan.encoder_models import WORDS, write_bert_directory

# The proof of batch invariance needs more positions than the placeholder prime of the text length.
LONG_BERT_CONFIG = {**TINY_CONFIGS["MiniLM"], "max_position_embeddings": 128}
PIXELS = np.random.default_rng(0).integers(0, 256, (7, 11, 3), np.uint8)


@pytest.fixture
def bert_directory(tmp_path):
    return write_bert_directory(tmp_path)


def compute_unbatched_embedding(model, token_ids):
    return model(tokens=[[1, *token_ids, 2]], lengths=[len(token_ids) + 2])["embeddings"][0]


@pytest.mark.slow
def test_embeddings_preserve_order_and_are_batch_independent(bert_directory, device):
    rng = np.random.default_rng(0)
    sequences = [rng.integers(3, len(WORDS), length) for length in (3, 37, 0, 13, 1, 38)]
    vectors = gpuplan.load(bert_directory, device=device).embed(
        " ".join(WORDS[index] for index in token_ids) for token_ids in sequences
    )
    reference = gpuplan.load(bert_directory, device="numpy")
    np.testing.assert_allclose(
        vectors, [compute_unbatched_embedding(reference, token_ids) for token_ids in sequences], atol=1e-5
    )
    assert reference.embed([]).shape == (0, 16)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "mean_sqrt_len_tokens", "lasttoken"])
def test_bundled_encoder_is_proved_batch_invariant(bert_directory, pooling):
    write_model_directory(bert_directory, LONG_BERT_CONFIG)
    (bert_directory / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))
    model = gpuplan.load(bert_directory, device="numpy")
    assert is_batch_invariant(model.spec, model.checkpoint)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        (", lengths=lengths)", ")"),
        ("sum(where(is_text, hidden, 0), axis=1)", "sum(hidden, axis=1)"),
        ("count: maximum(lengths[:, None], 1)", "count: T + 0 * lengths[:, None]"),
        ("arange(T)[:, None] < lengths", "arange(T)[:, None] <= lengths"),
        ("repeat(layer, layers, embedded)", "repeat(layer, layers, embedded - mean(embedded, axis=0)) + embedded"),
        ("position_embedding[:T]", "position_embedding[:T] + arange(B)[:, None, None] * position_embedding[0]"),
    ],
)
def test_encoder_that_reads_padding_or_other_texts_is_batch_independent(bert_directory, original, replacement):
    write_model_directory(bert_directory, LONG_BERT_CONFIG)
    paths = [MODEL_SPECS_DIRECTORY / "bert.yaml", PARTS_DIRECTORY / "pooling.yaml"]
    assert any(original in path.read_text() for path in paths)
    for path in paths:
        spec_text = path.read_text().replace("include: [pooling]", "include: [pooling.yaml]")
        (bert_directory / path.name).write_text(spec_text.replace(original, replacement))
    model = gpuplan.load(bert_directory, bert_directory / "bert.yaml", device="numpy")
    expected = [compute_unbatched_embedding(model, token_ids) for token_ids in ([3, 4, 5], [6], [4] * 20)]
    np.testing.assert_allclose(model.embed(["a b c", "d", "b " * 20]), expected, atol=1e-5)


def test_truncates_only_if_enabled_and_escapes_special_tokens(bert_directory):
    (bert_directory / "sentence_bert_config.json").write_text('{"max_seq_length": 6, "do_lower_case": true}')
    model = gpuplan.load(bert_directory, device="numpy")
    np.testing.assert_allclose(
        model.embed("A b c d e", truncate=True)[0], compute_unbatched_embedding(model, [3, 4, 5, 6]), atol=1e-5
    )
    np.testing.assert_allclose(model.embed(["[SEP]"])[0], compute_unbatched_embedding(model, [0, 0, 0]), atol=1e-5)
    np.testing.assert_array_equal(model.embed("a b c " * 99_999, truncate=True), model.embed("a b c a"))
    for texts, message in (
        (["a " * 99_999], "the text has more than 12 tokens"),
        (["a", "a b c d e"], "text 2 has 7 tokens.*max_length 6"),
        ([None], "text 1"),
        (["\ud800"], "lone surrogate"),
    ):
        with pytest.raises(UserError, match=message):
            model.embed(texts)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", '[{"type": "models.Dense", "path": "2_Dense"}]', "modules is 'Dense'"),
        ("modules.json", "[1]", "not a list of modules"),
        ("1_Pooling/config.json", '{"pooling_mode": ["cls", "mean"]}', r"pooling is 'cls\+mean'"),
        ("1_Pooling/config.json", "{}", "1_Pooling/config.json"),
    ],
)
def test_rejects_unsupported_modules_and_pooling(bert_directory, file, content, message):
    (bert_directory / file).write_text(content)
    with pytest.raises(UserError, match=message):
        gpuplan.load(bert_directory, device="numpy").embed(["a"])


def test_length_bucketing_bounds_shape_count_and_padding():
    lengths = np.random.default_rng(0).integers(2, 201, 1009).tolist()
    batches = list(batch_by_length(lengths, 200))
    assert sorted(index for text_indices, _ in batches for index in text_indices) == list(range(1009))
    assert all(
        len(text_indices) <= row_count and lengths[text_indices[0]] <= padded_length
        for text_indices, (row_count, padded_length) in batches
    )
    assert len({shape for _, shape in batches}) <= 10
    assert sum(row_count * padded_length for _, (row_count, padded_length) in batches) < 1.5 * sum(lengths)


def test_embed_command_outputs_one_vector_per_line(bert_directory, run_cli, monkeypatch):
    expected = gpuplan.load(bert_directory, device="numpy").embed(["a b", "", "c\fd", "e"])
    (bert_directory / "lines.txt").write_bytes(data := b"\xef\xbb\xbfa b\r\n\r\nc\fd\ne")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data + b"\n")))
    status, output, _ = run_cli("embed", bert_directory, "--device", "numpy")
    assert status == 0
    np.testing.assert_array_equal(np.float32([json.loads(line) for line in output.splitlines()]), expected)
    run_cli(
        "embed", bert_directory, bert_directory / "lines.txt", "-o", bert_directory / "vectors.npy", "--device", "numpy"
    )
    np.testing.assert_array_equal(np.load(bert_directory / "vectors.npy"), expected)
    assert "gpuplan embed" in run_cli("run", bert_directory, "-p", "a")[2]
    assert "not an image classifier" in run_cli("run", bert_directory, "--image", "cat.jpg")[2]


@pytest.mark.slow
@pytest.mark.parametrize("config_name", TINY_CONFIGS)
def test_explain_and_check_use_default_sizes(tmp_path, device, config_name):
    model = gpuplan.load(write_model_directory(tmp_path, TINY_CONFIGS[config_name]), device=device)
    assert "B=1" in str(model.explain(profile="h100"))
    assert not plan_check.check_plan(model, check_workloads.create_check_workload(model)).mismatch


def test_run_command_prints_top_labels(tmp_path, run_cli):
    model = gpuplan.load(write_model_directory(tmp_path, TINY_CONFIGS["ResNet-50"]), device="numpy")
    Image.fromarray(PIXELS).save(image_path := tmp_path / "image.png")
    probabilities = model(pixels=model.classifier.preprocess_image(PIXELS)[None])["probabilities"][0]
    expected = "".join(f"{probabilities[index]:7.2%}  label {index}\n" for index in np.argsort(-probabilities)[:3])
    assert run_cli("run", tmp_path, "--image", image_path, "--top", 3, "--device", "numpy")[:2] == (0, expected)
    predictions = model.classify([PIXELS[::-1]] * 17 + [image_path], top=99)
    assert (len(predictions), predictions[-1][0].probability) == (18, pytest.approx(probabilities.max()))
    assert model.classify([]) == []
    image_path.write_bytes(image_path.read_bytes()[:99])
    status, _, stderr = run_cli("run", tmp_path, "--image", image_path)
    assert status == 2 and "cannot read the image" in stderr


def test_read_image_applies_orientation_bit_depth_and_transparency(tmp_path):
    def round_trip_image(image, **settings):
        image.save(tmp_path / "image.png", **settings)
        return np.asarray(read_image(tmp_path / "image.png"))

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert np.array_equal(round_trip_image(Image.fromarray(np.rot90(PIXELS)), exif=exif), PIXELS)
    grey, opaque = PIXELS[..., 0], PIXELS[..., :1] > 99
    for grey_pixels in (grey, grey.astype(np.uint16) * 257):
        assert np.array_equal(round_trip_image(Image.fromarray(grey_pixels)), PIXELS[..., [0, 0, 0]])
    rgba = np.concatenate([PIXELS, np.uint8(255) * opaque], axis=2)
    assert np.array_equal(round_trip_image(Image.fromarray(rgba)), np.where(opaque, PIXELS, 255))
    palette = Image.fromarray(np.uint8(opaque[..., 0]))
    palette.putpalette([1, 2, 3, 40, 50, 60])
    assert np.array_equal(round_trip_image(palette, transparency=0), np.where(opaque, [40, 50, 60], 255))


def test_batch_command_embeds_and_reports_overlong_text_in_its_row(bert_directory, run_cli, tmp_path):
    texts = [WORDS[3], f"{WORDS[4]} " * 500, f"{WORDS[5]} {WORDS[3]}"]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    run_cli(
        "batch",
        bert_directory,
        "--input",
        tmp_path / "in.jsonl",
        "--output",
        tmp_path / "out.jsonl",
        "--device",
        "numpy",
    )
    first_row, overlong_row, last_row = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    expected = gpuplan.load(bert_directory, device="numpy").embed(texts[::2])
    np.testing.assert_array_equal(np.float32([first_row["embedding"], last_row["embedding"]]), expected)
    assert "502 tokens" in overlong_row["error"]
