"""Runs a language model's entry point `encoder`, which writes its outputs to pages that the model's steps read."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from executors.locking import synchronized
from gpuplan.engine.plans.selector import convert_step_errors
from gpuplan.engine.request import EncoderInput, Request
from gpuplan.inputs.arrays import convert_inputs, validate_input_shapes
from gpuplan.runtime.executable_cache import CacheEntry, CompileRequest, ExecutableCache
from gpuplan.runtime.model_source import ModelSource
from gpuplan.runtime.plan_cache import compute_graph_digest
from specs.binding.binder import infer_sizes, read_param
from specs.binding.encoder_graphs import bind_encoder, bind_encoder_symbolically
from specs.builtins.encoder_cache import SLOTS_INPUT
from specs.ir.attributes import CacheKind
from specs.ir.batch_metadata import PAGE_SIZE, BatchShape, count_kv_slots
from specs.ir.graph import Graph, Shape
from specs.ir.row_padding import ROW_COUNT_INPUT, pad_rows, resize_shape
from specs.parser.syntax_tree import Spec
from specs.support.errors import UserError
from specs.support.integers import ceil_div, ceil_power_of_two

TEXT_INPUT = "source_tokens"  # an encoder with only this input reads the prompt
START_TOKEN_PARAM = "decoder_start_token"
MIN_RANGE_ROWS = 64
MAX_CACHED_PLANS = 16

Sizes = tuple[tuple[str, int], ...]
ShapeFactory = Callable[[int], Mapping[str, Shape]]  # returns the inputs' shapes for a value of the first size


class _EncoderGraph(NamedTuple):
    graph: Graph
    digest: str


class _GraphSelection(NamedTuple):
    """The graph for one set of input shapes."""

    graph: Graph
    digest: str
    row_count: int  # of the outputs
    dynamic_size: int | None = None  # the value of the size along which `graph` is padded


class EncoderRunner:
    """Compiles one plan per power of two of the first size, if padding provably leaves the outputs unchanged."""

    def __init__(self, source: ModelSource, spec: Spec, batch: BatchShape, executable_cache: ExecutableCache) -> None:
        """`spec` is the entry point of the model `source`, and `batch` is any step for which that model binds."""
        self.spec = spec
        self._source = source
        self._batch = batch
        self._executable_cache = executable_cache
        self._plan_digests: dict[str, None] = {}  # least recently used first
        self._get_exact_graph = lru_cache(MAX_CACHED_PLANS)(self._bind_exact_graph)
        self._get_symbolic_graph = lru_cache(MAX_CACHED_PLANS)(self._bind_symbolic_graph)
        self._get_range_graph = lru_cache(MAX_CACHED_PLANS)(self._bind_range_graph)
        self._start_token_id = read_param(*source, START_TOKEN_PARAM) if self.reads_text else None

    @property
    def reads_text(self) -> bool:
        return self.spec.inputs.keys() == {TEXT_INPUT}

    def create_input(self, arrays: Mapping[str, Any]) -> EncoderInput:
        """Validate and copy the inputs of one run. Any thread may call this."""
        if len(self._executable_cache.device_caches) > 1:
            raise UserError("a model's encoder runs on one device; name one with --device")
        arrays = {name: np.array(array, order="C") for name, array in convert_inputs(self.spec, arrays).items()}
        shapes = {name: array.shape for name, array in arrays.items()}
        if empty_names := [name for name, array in arrays.items() if not array.size]:
            raise UserError(f"the encoder's input {empty_names[0]} is empty")
        selection, max_row_count = self._select_graph(shapes), self._batch.encoder_length
        if 0 < max_row_count < selection.row_count:
            raise UserError(
                f"the encoder's output has {selection.row_count:,} rows, but max_encoder_length is {max_row_count:,}"
            )
        digest = hashlib.sha256(repr((selection.digest, shapes)).encode())
        for array in arrays.values():
            digest.update(array.data)
        return EncoderInput(arrays, digest.digest(), selection.row_count)

    def resolve_inputs(self, request: Request) -> Request:
        """Validate the encoder inputs of `request`. If cross-attention lacks one, the prompt becomes it."""
        inputs = request.encoder_inputs
        if self._source.spec.encoded_names:
            if [encoder_input.position for encoder_input in inputs] not in ([], [None]):
                raise UserError("a model with cross-attention takes one encoder input, which has no position")
            return request if inputs else self._move_prompt_to_encoder(request)
        stop = 0
        for encoder_input in inputs:
            start = encoder_input.position
            if start is None or not stop <= start <= len(request.prompt_token_ids) - encoder_input.row_count:
                raise UserError(f"images must be in order within the prompt, and not overlap, got position {start}")
            stop = start + encoder_input.row_count
        return request

    def _move_prompt_to_encoder(self, request: Request) -> Request:
        """Return the request in which the encoder reads the prompt, and the decoder starts from its start token."""
        if not self.reads_text:
            raise UserError(
                f"this model's encoder reads {', '.join(self.spec.inputs)}, not text; "
                "for a speech model, use `gpuplan transcribe`"
            )
        if request.logits_output is not None or request.prompt_logprobs:
            raise UserError(
                "an encoder-decoder predicts no tokens of its prompt; "
                f"for the decoder's logits, pass the inputs `tokens` and `{TEXT_INPUT}`"
            )
        if type(self._start_token_id) is not int:
            raise UserError(f"{self.spec.path}: the param {START_TOKEN_PARAM} must be the decoder's first token id")
        if len(request.prompt_token_ids) > self._batch.encoder_length:
            raise UserError(
                f"the prompt has {len(request.prompt_token_ids):,} tokens, "
                f"but the encoder reads at most {self._batch.encoder_length:,}"
            )
        encoder_input = self.create_input({TEXT_INPUT: request.prompt_token_ids})
        return replace(request, prompt_token_ids=[self._start_token_id], encoder_inputs=(encoder_input,))

    def compile_plan(
        self, encoder_input: EncoderInput, show_progress: bool = False
    ) -> tuple[CacheEntry, _GraphSelection]:
        """Create the executable for `encoder_input`, and with it the pool's buffers. Raise StepError on failure."""
        with convert_step_errors():
            selection = self._select_graph({name: array.shape for name, array in encoder_input.arrays.items()})
            return self._executable_cache.get_entry(self._request_plan(selection, show_progress)), selection

    def precompile_text_plans(self) -> None:
        """Compile a plan for each range of prompt lengths, from the longest, whose scratch buffers the others share."""
        if self.reads_text:
            with convert_step_errors():
                for selection in self._list_ranges(lambda size: {TEXT_INPUT: (size,)}, 1, self._batch.encoder_length):
                    self._executable_cache.get_entry(self._request_plan(selection, show_progress=True))

    @synchronized
    def precompile_image_plans(self, get_shapes: ShapeFactory, min_size: int, max_size: int) -> None:
        """Compile a plan for each range of an image's token count, and load the weights if the free memory holds them.

        Only the smallest plan gets buffers, since no image may ever come. Raise StepError on failure.
        """
        cache = self._executable_cache
        with convert_step_errors():
            for selection in self._list_ranges(get_shapes, min_size, max_size):
                plan = cache.compile_without_buffers(request := self._request_plan(selection, show_progress=True))
            if plan and cache.has_free_memory(plan.device_bytes):  # a failed allocation would set a memory limit
                cache.get_entry(request)

    def _list_ranges(self, get_shapes: ShapeFactory, min_size: int, max_size: int) -> list[_GraphSelection]:
        """Return the graphs for the sizes from `max_size` down to `min_size`, or only the first if it is exact."""
        selections = [self._select_graph(get_shapes(size := max_size))]
        while selections[-1].dynamic_size and (size := ceil_power_of_two(size) // 2) >= max(min_size, MIN_RANGE_ROWS):
            selections.append(self._select_graph(get_shapes(size)))
        return selections

    def _request_plan(self, selection: _GraphSelection, show_progress: bool) -> CompileRequest:
        """Return the request for the plan of `selection`. If it adds one too many, discard the least recently used."""
        self._plan_digests[selection.digest] = self._plan_digests.pop(selection.digest, None)
        if len(self._plan_digests) > MAX_CACHED_PLANS:
            self._executable_cache.discard_graph(oldest_digest := next(iter(self._plan_digests)))
            del self._plan_digests[oldest_digest]
        return CompileRequest(selection.digest, lambda: selection.graph, 0, "the encoder", False, show_progress)

    def submit_run(self, encoder_input: EncoderInput, page_ids: Sequence[int]) -> None:
        """Queue the run that writes the outputs to `page_ids`.

        Raise StepError if planning, allocation or a run-time check fails. No other page is affected.
        """
        entry, selection = self.compile_plan(encoder_input)
        padding_slot = count_kv_slots(self._executable_cache.page_counts[CacheKind.ENCODER]) - 1
        slots = np.full(selection.graph.inputs[SLOTS_INPUT].size, padding_slot, np.int32)
        rows = np.arange(selection.row_count)
        slots[rows] = np.array(page_ids)[rows // PAGE_SIZE] * PAGE_SIZE + rows % PAGE_SIZE
        inputs = {**encoder_input.arrays, SLOTS_INPUT: slots}
        if selection.dynamic_size is not None:
            if entry.plan is None:  # a device's buffers accept shorter arrays
                inputs = {name: np.resize(array, selection.graph.inputs[name].shape) for name, array in inputs.items()}
            inputs[ROW_COUNT_INPUT] = np.array(selection.dynamic_size)
        with convert_step_errors():
            run = entry.executable.submit(inputs)
            if entry.plan and entry.plan.checks:
                run.result()

    def build_standalone_graph(self, sizes: Mapping[str, int]) -> Graph:
        """Return the graph for exactly `sizes`, outside the engine: its caches have the pages for one run."""
        row_count = self._get_exact_graph(tuple(sizes.items())).graph.inputs[SLOTS_INPUT].size
        batch = replace(self._batch, encoder_page_count=ceil_div(row_count, PAGE_SIZE))
        return bind_encoder(*self._source, self.spec, sizes, batch)

    def _select_graph(self, shapes: Mapping[str, Shape]) -> _GraphSelection:
        sizes = infer_sizes(self.spec, shapes)
        if selection := self._select_range(shapes, sizes):
            return selection
        graph, digest = self._get_exact_graph(tuple(sizes.items()))
        validate_input_shapes(graph, shapes)
        return _GraphSelection(graph, digest, graph.inputs[SLOTS_INPUT].size)

    def _select_range(self, shapes: Mapping[str, Shape], sizes: Mapping[str, int]) -> _GraphSelection | None:
        if not sizes:
            return None
        size_name = self.spec.size_names[0]
        size, other_sizes = sizes[size_name], tuple(item for item in sizes.items() if item[0] != size_name)
        if not (binding := self._get_symbolic_graph(other_sizes)):
            return None
        expected_shapes = {name: resize_shape(node.shape, binding[1], size) for name, node in binding[0].inputs.items()}
        (row_count,) = expected_shapes.pop(SLOTS_INPUT)
        if expected_shapes != shapes:
            return None
        range_graph = self._get_range_graph(other_sizes, ceil_power_of_two(max(size, MIN_RANGE_ROWS)))
        return _GraphSelection(*range_graph, row_count, size) if range_graph else None

    @synchronized
    def _bind_exact_graph(self, sizes: Sizes) -> _EncoderGraph:
        graph = bind_encoder(*self._source, self.spec, dict(sizes), self._batch)
        return _EncoderGraph(graph, compute_graph_digest(graph))

    @synchronized
    def _bind_symbolic_graph(self, other_sizes: Sizes) -> tuple[Graph, int] | None:
        try:
            return bind_encoder_symbolically(*self._source, self.spec, dict(other_sizes), self._batch)
        except UserError:
            return None

    @synchronized
    def _bind_range_graph(self, other_sizes: Sizes, capacity: int) -> _EncoderGraph | None:
        binding = self._get_symbolic_graph(other_sizes)
        graph = pad_rows(*binding, capacity) if binding else None
        return _EncoderGraph(graph, compute_graph_digest(graph)) if graph else None
