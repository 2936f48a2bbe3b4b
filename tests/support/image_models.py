"""A stub vision-language model, in which each pixel is one token."""

import base64
import io

import numpy as np
from PIL import Image

import gpuplan
from tests.support.stub_models import VOCAB_SIZE, write_stub_model

SPECIAL_TOKENS = ("<|endoftext|>", "<image>", "<pixel>", "<|im_start|>", "<|im_end|>")
TEMPLATE = """
{%- for message in messages %}<|im_start|>
  {%- if message.content is string %}{{ message.content }}
  {%- else %}{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}
  {%- endif %}
  {%- for call in message.tool_calls %}{{ '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}{% endfor -%}
<|im_end|>{% endfor %}<|im_start|>"""
WINDOW = 20
MIXERS = {
    "causal": "attention(rotated, cache(rotated), cache(heads), 0.1)",
    "bidirectional": f"attention(rotated, cache(rotated), cache(heads), 0.1, {WINDOW} * i or null, "
    "bidirectional_images=true)",
    "hybrid": "attention(rotated, cache(rotated), cache(heads), 0.1)"
    " + recurrence(heads[..., ::-1], rms_norm(heads) / sqrt(8), heads, 0.99, 0.3) / 4",
}
SPEC = f"""spec: 1
import: [nn]
include: [image_inputs, rotary_axes]
params:
  width: 16
  default_rope_sections: [2, 1, 1]
inputs:
  tokens: i32[T]
  image_biases: f32[T, 16]
blocks:
  layer(x, i):
    heads: split_heads(x, 8)
    rotated: rope(heads, rotary_positions, rope_frequencies(8, 100), axes=assign_rotary_axes(4))
    mixed: join_heads(MIXER)
    return: sin(3 * mixed + x) + (0 if is_image is null else image_biases)
graph:
  table: cos(arange({VOCAB_SIZE} * 16).reshape(-1, 16) ** 1.5)
  hidden: repeat(layer, 2, embed_images(table[tokens]))
  logits: 4 * sin(hidden @ table.T * 5) - where(abs(arange({VOCAB_SIZE}) - 64) < 32, 0, 20)
outputs: [logits]
entry_points:
  encoder:
    params:
      resize_policy: "'bounded_area'"
      patch_size: 1
      merge_size: 1
      resample: 0
      min_pixels: 1
      max_pixels: 4096
      max_image_tokens: 4096
      image_marker: "'<image>'"
      image_token: "'<pixel>'"
      image_prefix: "'['"
      image_suffix: "']'"
    inputs:
      pixels: i32[M, 1, 1]
      coordinates: i32[M, 1, 2]
      grid: i32[2]
    graph:
      image_embeddings: sin((pixels[:, 0] & 255) * arange(1, 17) / 64)
      image_biases: image_embeddings[:, ::-1] / 2
    outputs: [image_embeddings, image_biases]
"""


def write_image_model(directory, mixer="causal", template=TEMPLATE):
    checkpoint_path, spec_path = write_stub_model(directory, template=template, special_tokens=SPECIAL_TOKENS)
    spec_path.write_text(SPEC.replace("MIXER", MIXERS[mixer]))
    return checkpoint_path, spec_path


def load_image_model(directory, mixer="causal", device="numpy", template=TEMPLATE, context=256, **options):
    return gpuplan.load(*write_image_model(directory, mixer, template), device, "exact", context=context, **options)


def create_image(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encode_image(pixels, image_format="PNG"):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), image_format)
    return buffer.getvalue()


def create_data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def create_message(*contents, role="user"):
    """Return a message with a part for each text or image."""
    parts = [
        {"type": "text", "text": content} if isinstance(content, str) else {"type": "image", "image": content}
        for content in contents
    ]
    return {"role": role, "content": parts}


def generate_text(model, *messages, max_tokens=8):
    return "".join(model.generate(list(messages), max_tokens, temperature=0))
