"""Graphs of one attention op over a KV cache, and their inputs."""

from dataclasses import replace
from functools import partial

import numpy as np

from planner.rules.precision import allow_int8_scores
from specs.builtins.attention import CachedValue, build_attention
from specs.builtins.score_functions import trace_score_function
from specs.ir import builders
from specs.ir.attributes import NameAttributes
from specs.ir.graph import DebugInfo, Graph, create_node
from specs.ir.op_definitions import ATTENTION_OPS
from specs.ir.opcodes import Op
from specs.support.errors import SourceLocation

MAX_HEAD_COUNT = 128


def add_position_bias(score, head, query, key):
    """A score block that depends on every parameter, and reads an array."""
    slopes = builders.elementwise(Op.SIN, builders.iota(MAX_HEAD_COUNT))
    distance = builders.elementwise(
        Op.COS, builders.elementwise(Op.SUBTRACT, query, builders.elementwise(Op.ADD, key, key))
    )
    bias = builders.elementwise(Op.MULTIPLY, builders.gather(slopes, head, 0), distance)
    return builders.elementwise(Op.ADD, builders.elementwise(Op.TANH, score), bias)


def build_cached_attention_graph(batch, head_size, window=None, features=(), head_count=4, kv_head_count=2):
    """`features` may hold `score` (with sinks), `latent` (the values are a prefix of the keys), `selected`, `int8`."""
    q, k, v = (
        create_node(Op.INPUT, (), (batch.token_count, input_head_count, head_size), "f32", NameAttributes(name))
        for name, input_head_count in (("q", head_count), ("k", kv_head_count), ("v", kv_head_count))
    )
    keys, options = CachedValue(k, 1, batch), {}
    values = replace(keys, prefix_size=head_size // 3 * 2) if "latent" in features else CachedValue(v, 2, batch)
    if "score" in features:
        options["trace_score_function"] = partial(
            trace_score_function,
            lambda block, parameters: block(*parameters),
            add_position_bias,
            None,
            (1, 3, -2, 5) * (head_count // 4),
        )
    if "selected" in features:  # some positions are in the future, and some are negative
        positions = builders.elementwise(Op.SUBTRACT, builders.elementwise(Op.MULTIPLY, builders.iota(131), 2), 6)
        options["selected"] = builders.broadcast(positions, (batch.token_count, 131))
    options["bidirectional_images"] = batch.has_images
    result = build_attention(builders.elementwise(Op.MULTIPLY, q, 2), keys, values, window=window, **options)
    if "int8" in features:
        result = allow_int8_scores(result)
    attention_node = result if result.op in ATTENTION_OPS else result.args[0]
    names = {attention_node: "attended", attention_node.args[2]: "values", attention_node.args[1]: "keys"}
    debug_info = {node: DebugInfo(name, SourceLocation("test", 1, "")) for node, name in names.items()}
    return Graph({"q": q, "k": k, "v": v, "batch": batch.create_input_node()}, {"y": result}, {}, debug_info)


def make_step_inputs(graph, batch, chunks, seed):
    """Return inputs that f16 represents exactly, so that f32 tolerances apply to an f16 KV cache."""
    rng = np.random.default_rng(seed)
    inputs = {name: rng.standard_normal(graph.inputs[name].shape).astype(np.float16) for name in "qkv"}
    return inputs | {"batch": batch.pack_metadata(chunks)}
