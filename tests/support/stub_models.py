"""Stub language models, which have a tokenizer and no weights, and a test server for them."""

import threading
import time
from contextlib import contextmanager
from unittest import mock

import openai

import gpuplan
from benchmarks.support import synthetic_vocabulary
from gpuplan.server.address import ListenAddress
from gpuplan.server.app import Server
from gpuplan.server.services import ServingConfig
from tests.support.files.gguf_files import open_gguf_writer

VOCAB_SIZE = 300  # token i is byte i
EOS_TOKEN_ID = VOCAB_SIZE - 1
# The logits are sensitive, so one wrong cache row or one extra token in the state changes the sampled token.
TOKEN_MIXERS = {
    "attention": "attention(rotated, cache(rotated[..., ::-1]), cache(heads), scale=0.1)",
    "recurrent": "recurrence(heads[..., ::-1], rms_norm(heads) / sqrt(8), recent(heads, 2)[..., 0], 0.99, 0.3)",
}
# The logits favour printable ASCII, which tokenizes back to the sampled ids.
STUB_MODEL_SPEC = f"""spec: 1
import: [nn]
inputs:
  tokens: i32[T]
  positions: i32[T]
graph:
  ids: arange({VOCAB_SIZE})
  table: cos(arange({VOCAB_SIZE} * 16).reshape(-1, 16) ** 1.5)
  heads: split_heads(table[tokens], 8)
  rotated: rope(heads, positions, rope_frequencies(8, 100))
  logits: 4 * sin(join_heads(MIXER) @ table.T * 5) - where(abs(ids - 64) < 32, 0, 20)
outputs: [logits]
"""


def write_stub_model(directory, mixer="attention", template=None, special_tokens=synthetic_vocabulary.SPECIAL_TOKENS):
    """Return the paths of the written checkpoint and spec. `template` is Jinja source."""
    checkpoint_path, spec_path = directory / "stub.gguf", directory / "stub.yaml"
    spec_path.write_text(STUB_MODEL_SPEC.replace("MIXER", TOKEN_MIXERS[mixer]))
    with open_gguf_writer(checkpoint_path, "stub") as writer:
        template_source = template or synthetic_vocabulary.CHAT_TEMPLATE
        with mock.patch.multiple(synthetic_vocabulary, CHAT_TEMPLATE=template_source, SPECIAL_TOKENS=special_tokens):
            synthetic_vocabulary.add_vocabulary(writer, VOCAB_SIZE)
    return checkpoint_path, spec_path


def load_stub_model(directory, *args, device="numpy", context=256, **model_options):
    return gpuplan.load(*write_stub_model(directory, *args, **model_options), device, "exact", context=context)


@contextmanager
def run_test_server(model, api_key=None, allowed_hosts=(), allowed_origins=(), **config_fields):
    """Serve `model` on loopback, and yield an `openai` client with the extra attributes `server` and `port`."""
    address = ListenAddress("127.0.0.1", 0, api_key, allowed_hosts, allowed_origins)
    server = Server(model, address, ServingConfig(**config_fields))
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    try:
        with openai.OpenAI(
            base_url=f"{address.url}/v1", api_key=api_key or "none", max_retries=0, timeout=60
        ) as client:
            client.server, client.port = server, address.socket.getsockname()[1]
            wait_until(lambda: server.started)
            yield client
    finally:
        server.should_exit = True
        thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "timed out after 60 s waiting for condition"
        time.sleep(0.002)


def make_user_messages(text):
    return [{"role": "user", "content": text}]


def generate_greedy_text(model, prompt, max_tokens=12, **settings):
    return "".join(model.generate(prompt, max_tokens, temperature=0, **settings))


def request_chat_completion(client, messages="Hello", **fields):
    messages = make_user_messages(messages) if isinstance(messages, str) else messages
    return client.chat.completions.create(
        model="any", messages=messages, **{"temperature": 0, "max_tokens": 12, **fields}
    )
