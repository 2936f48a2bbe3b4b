import http.client
import json
import threading
from contextlib import closing

import pytest

from executors.locking import RUNTIME_LOCK
from gpuplan.engine.core import EngineCore
from tests.support.chat.chat_templates import load_template_model
from tests.support.chat.scripted_output import ScriptedOutput
from tests.support.stub_models import load_stub_model, run_test_server


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with run_test_server(load_stub_model(tmp_path_factory.mktemp("served"))) as client:
        yield client


@pytest.fixture(scope="module")
def reference_model(tmp_path_factory):
    """Return the same model as `client` serves, for direct use without the server."""
    return load_stub_model(tmp_path_factory.mktemp("oracle"))


@pytest.fixture
def send_request():
    """Return a function that sends a raw HTTP request and returns the response, with its parsed content as `body`."""

    def send_request(client, path, body=None, method=None, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", client.port, timeout=60)) as connection:
            headers = {"Content-Type": "application/json", **headers}
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
            response = connection.getresponse()
            data = response.read()
        response.body = json.loads(data) if "json" in response.headers.get("content-type", "") else data.decode()
        return response

    return send_request


@pytest.fixture
def step_gate(monkeypatch):
    """Return an event. While it is clear, engine steps only remove cancelled requests."""
    step_gate, step = threading.Event(), EngineCore.step

    def run_gated_step(self, *args):
        if step_gate.wait(0.002) or self.failure:
            return step(self, *args)
        with RUNTIME_LOCK:
            self._update_requests()
        return True

    step_gate.set()
    monkeypatch.setattr(EngineCore, "step", run_gated_step)
    return step_gate


@pytest.fixture(scope="module")
def agent_client(tmp_path_factory):
    """Return a client of a model whose template has tools, and opens the reasoning in the prompt."""
    with run_test_server(load_template_model(tmp_path_factory.mktemp("agent"), "qwen3-coder")) as client:
        yield client


@pytest.fixture
def scripted_output(agent_client, monkeypatch):
    return ScriptedOutput(monkeypatch, agent_client.server.service.model.tokenizer)
