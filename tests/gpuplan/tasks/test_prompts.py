"""Messages with images become token ids and encoder inputs."""

import io
import json
import struct
import subprocess
import sys
import zlib

import pytest

from gpuplan import UserError
from gpuplan.inputs import image_files
from tests.support.image_models import (
    TEMPLATE,
    create_data_url,
    create_image,
    create_message,
    encode_image,
    generate_text,
    load_image_model,
    write_image_model,
)
from tests.support.stub_models import load_stub_model

IMAGE = create_image(2, 3)
IMAGE_MARKUP = f"[{'<pixel>' * 6}]"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_image_model(tmp_path_factory.mktemp("model"))


def create_png_header(width, height):
    """Return a PNG file whose header states a size for which it has no data."""
    data, header = encode_image(IMAGE), b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_every_kind_of_source_gives_the_same_prompt(model, tmp_path):
    (path := tmp_path / "image.png").write_bytes(data := encode_image(IMAGE))
    parts = [
        {"type": "image", "image": source} for source in (IMAGE, image_files.read_image(IMAGE), data, path, str(path))
    ]
    parts.append({"type": "image_url", "image_url": {"url": create_data_url(data)}})
    token_ids, encoder_inputs = model.prompt_encoder.encode_messages([{"role": "user", "content": parts}], None)
    assert token_ids == model.tokenizer.encode_markup(f"<|im_start|>{IMAGE_MARKUP * 6}<|im_end|><|im_start|>")
    assert [encoder_input.position for encoder_input in encoder_inputs] == list(range(2, 50, 8))
    assert len({encoder_input.digest for encoder_input in encoder_inputs}) == 1


@pytest.mark.parametrize("text", ["<image>", "<pixel>", "\ufdd30\ufdeb", "\ufdd37\ufdeb", "<ima"])
def test_placeholder_string_in_a_message_is_encoded_as_text(model, text):
    encode, encode_markup = model.tokenizer.encode, model.tokenizer.encode_markup
    messages = [{"role": "user", "content": text}, create_message(text, IMAGE)]
    assert model.encode(messages) == [
        *encode_markup("<|im_start|>"),
        *encode(text),
        *encode_markup("<|im_end|><|im_start|>"),
        *encode(text),
        *encode_markup(f"{IMAGE_MARKUP}<|im_end|><|im_start|>"),
    ]


def test_renders_string_content_and_tool_images_that_the_template_lacks(tmp_path):
    template = (
        "{% for message in messages %}{% if message.role == 'tool' %}({{ message.content + '' }}){% else %}"
        "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
        "{% endif %}{% endfor %}"
    )
    model = load_image_model(tmp_path, template=template)
    assert model.encode("A") == model.tokenizer.encode("A")
    model = load_image_model(
        tmp_path,
        template=template.replace("% else %", "% elif message.content is string %}{{ message.content }}{% else %"),
    )
    token_ids = model.encode([create_message(IMAGE, "A"), create_message("B", IMAGE, role="tool")])
    assert token_ids == model.tokenizer.encode_markup(f"{IMAGE_MARKUP}A(B{IMAGE_MARKUP})")


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (create_message(create_png_header(8193, 8192)), "image 1 has 8,193 x 8,192 pixels.* limit of 67,108,864"),
        (create_message(create_png_header(10**5, 10**5)), "image 1 exceeds the limit of 67,108,864 pixels"),
        (create_message(IMAGE, encode_image(create_image(9, 9))[:99]), r"cannot read image 2 \(.*truncated"),
        (create_message(b""), r"cannot read image 1 \(unknown format\)"),
        (create_message(encode_image(IMAGE, "EPS")), "unknown format"),
        (create_message(3), "an image must be a file's path or bytes"),
        (create_message(create_image(16, 16)), "has 261 tokens, but the context length is 256"),
        (create_message(*[IMAGE] * 129), "has 129 images, but the limit is 128"),
        (create_message(IMAGE, role="system"), "Only a user message or a tool's result"),
        ({"role": "user", "content": [{"type": "image", "image": "https://localhost/a.png"}]}, "nothing is downloaded"),
        ({"role": "user", "content": [{"type": "image"}]}, "A content part must be"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_image_is_rejected(model, message, error):
    with pytest.raises(UserError, match=error):
        generate_text(model, message)


def test_image_tokens_are_limited_without_a_context_length(model):
    message = create_message(create_image(23, 23), b"an image that is never decoded")
    with pytest.raises(UserError, match="more than 512 tokens"):
        model.prompt_encoder.encode_messages([message], None)


def test_text_model_or_text_template_rejects_an_image(tmp_path):
    with pytest.raises(UserError, match=r"stub\.gguf cannot read images"):
        generate_text(load_stub_model(tmp_path), create_message(IMAGE))
    with pytest.raises(UserError, match="wrote <image> 0 times for 1 images"):
        generate_text(load_image_model(tmp_path, template=TEMPLATE.replace("<image>", "")), create_message(IMAGE))


def test_explain_shows_the_tower_for_one_image(tmp_path):
    model = load_image_model(tmp_path, params={"max_image_tokens": 70})
    titles = [model.create_workload(dims=dims, encoder=True).title for dims in ({}, {"M": 5})]
    assert titles == ["stub.gguf, encoder: M=70", "stub.gguf, encoder: M=5"]


@pytest.mark.slow
def test_text_request_imports_no_image_code(tmp_path):
    script = (
        "import sys, gpuplan; model = gpuplan.load(*sys.argv[1:], 'numpy'); list(model.generate('A', 2));"
        "assert not {'PIL', 'gpuplan.inputs.image_processing'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, *write_image_model(tmp_path)], check=True)


@pytest.mark.slow
def test_run_chat_and_batch_give_the_replies_of_generate(model, run_cli, tmp_path, monkeypatch):
    other_image, (checkpoint_path, spec_path) = create_image(4, 2, seed=1), write_image_model(tmp_path)
    (path := tmp_path / "an image.png").write_bytes(encode_image(IMAGE))
    (other_path := tmp_path / "other.png").write_bytes(encode_image(other_image))
    options = [checkpoint_path, "--spec", spec_path, "--device", "numpy", "--precision", "exact", "--temp", 0, "-n", 8]
    reply = generate_text(model, message := create_message(IMAGE, other_image, "A"))
    assert reply != generate_text(model, create_message(other_image, IMAGE, "A"))
    assert run_cli("run", *options, "-p", "A", "--image", path, "--image", other_path)[:2] == (0, f"{reply}\n")
    assert "requires a prompt" in run_cli("run", *options, "--image", path)[2]

    monkeypatch.setattr(
        sys,
        "stdin",
        io.TextIOWrapper(
            io.BytesIO(f"/image {other_path}\n/undo\n/image '{path}'\n/image {other_path}\nA\nB".encode())
        ),
    )
    next_reply = generate_text(model, message, create_message(reply, role="assistant"), create_message("B"))
    assert run_cli("chat", *options)[:2] == (0, f"{reply}\n{next_reply}\n")

    lines = [
        json.dumps({"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "A"}]}]})
        for sources in ([str(path), create_data_url(other_path.read_bytes())], ["missing.png"])
        for parts in [[{"type": "image", "image": source} for source in sources]]
    ]
    (tmp_path / "requests.jsonl").write_text("\n".join(lines))
    run_cli("batch", *options, "--input", tmp_path / "requests.jsonl", "--output", tmp_path / "results.jsonl")
    first_row, second_row = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert first_row["text"] == reply and "cannot read the image missing.png" in second_row["error"]
