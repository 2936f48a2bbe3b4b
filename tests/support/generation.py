"""Runs requests on an engine, and computes their expected tokens without one."""

from dataclasses import replace

import numpy as np

from executors.reference.interpreter import ReferenceExecutable, ReferenceInterpreter
from executors.reference.sampling import sample_token
from gpuplan.engine.cache.sizing import create_standalone_chunk
from gpuplan.engine.config import EngineConfig
from gpuplan.engine.request import TokenEvent
from gpuplan.tasks.generation import stream_token_ids


class ReferenceModel:
    """The oracle: evaluates a model's graph on the NumPy interpreter, with no scheduler, padding or shared cache."""

    def __init__(self, model):
        self._runner = model.runner
        self._interpreter = ReferenceInterpreter()
        self._executables = {}

    def compute_logits(self, token_ids):
        return self._run_step(token_ids, start=0, step_index=0)

    def generate_tokens(self, request):
        """Return `request.max_tokens` tokens, ignoring the stop tokens and what only the separate sampler applies."""
        token_ids, new_ids = [], list(request.prompt_token_ids)
        for step_index in range(request.max_tokens):
            logits = self._run_step(new_ids, len(token_ids), step_index)[-1]
            token_ids += new_ids
            penalty = np.float32(request.sampling_params.repeat_penalty)
            logits[token_ids] = np.where(logits < 0, logits * penalty, logits / penalty)[token_ids]
            settings = np.float32(request.sampling_params.to_settings_row())
            new_ids = [sample_token(logits, *settings, request.seed, len(token_ids) - 1)]
        return (token_ids + new_ids)[len(request.prompt_token_ids) :]

    def _run_step(self, token_ids, start, step_index):
        batch = replace(self._runner.sizing.get_batch_shape(len(token_ids)), window_page_count=0)
        if batch not in self._executables:
            graph = self._runner.build_graph(batch, include_sampler=False)
            self._executables[batch] = ReferenceExecutable(self._interpreter, graph)
        chunk = create_standalone_chunk(batch, 0, start, len(token_ids))
        chunk = chunk._replace(read_state_index=step_index % 2, write_state_index=1 - step_index % 2)
        inputs = {"tokens": np.array(token_ids), "batch": batch.pack_metadata([chunk])}
        return self._executables[batch].submit(inputs).result()["logits"]


def configure_engine(model, max_sequence_count=1, enable_prefix_caching=True, require_ideal_plans=True, **config):
    """Return the model's engine. By default it starts no planning worker, which saves CPU time."""
    model.engine.configure(
        EngineConfig(
            max_sequence_count,
            enable_prefix_caching=enable_prefix_caching,
            require_ideal_plans=require_ideal_plans,
            **config,
        )
    )
    return model.engine


def generate_tokens(model, request):
    return list(stream_token_ids(model.engine, request))


def run_requests(engine, *requests):
    """Run the engine until it is idle, and return the events of each request."""
    events = [[] for _ in requests]
    for request, request_events in zip(requests, events, strict=True):
        engine.add_request(request, request_events.append)
    while engine.step():
        pass
    assert engine.allocated_page_and_slot_count == 0
    return events


def get_token_ids(events):
    """Return the token ids of a finished request's `events`."""
    assert not isinstance(events[-1], TokenEvent)
    return [event.id for event in events[:-1]]
