"""The separate sampler plan, which applies penalties, biases and grammar masks, and computes logprobs.

It is not fused into the model's plan, so that the host can compute its inputs while the model runs.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from executors.interface import Array
from gpuplan.engine.request import MAX_TOP_LOGPROBS, Request, TokenEvent
from specs.builtins import scan_sort
from specs.ir import builders
from specs.ir.attributes import NameAttributes, ReductionKind
from specs.ir.graph import DebugInfo, DType, Graph, Node, create_node, sort_topologically
from specs.ir.opcodes import Op
from specs.ir.sampling import (
    BITMASK_WORD_BITS,
    LOGIT_BLOCK_SIZE,
    SamplingParams,
    apply_repetition_penalty,
    compute_block_maxima,
    create_input_node,
    create_penalty_inputs,
    create_sample_node,
    unpack_bitmasks,
)
from specs.support.errors import SourceLocation
from specs.support.integers import ceil_div

MASKED_LOGIT = -1e30  # finite, since devices need not compute with infinity
BLOCK_SIZE = BITMASK_WORD_BITS  # logits per row of the bias table, and per word of a token bitmask
GREEDY_SETTINGS = SamplingParams(temperature=0).to_settings_row()


class SamplingRow(NamedTuple):
    request: Request
    position: int  # of the token that the logits follow
    token_counts: Counter[int]  # of the tokens generated so far
    token_bitmask: Array | None  # from the request's grammar
    seen_token_bits: int = 0  # bit `id` is set for each token that the repetition penalty applies to


class SamplerConfig(NamedTuple):
    """The key of a sampler plan. Penalties and masks are always applied, so that there are few plans."""

    row_count: int
    vocab_size: int
    has_logprobs: bool

    def build_graph(self) -> Graph:
        row_count, block_count = self.row_count, ceil_div(self.vocab_size, BLOCK_SIZE)
        penalty_inputs = create_penalty_inputs(row_count, self.vocab_size)
        inputs = {node.name: node for node in penalty_inputs}

        def add_input(name: str, dtype: DType, *shape: int) -> Node:
            return inputs.setdefault(name, create_input_node(name, dtype, *shape))

        raw_logits = create_logits_state(row_count, self.vocab_size)
        logits = apply_repetition_penalty(raw_logits, *penalty_inputs)
        # A gather, since a scatter's accumulators would need a buffer larger than the logits.
        bias_table = add_input("bias_table", "f32", row_count * block_count, BLOCK_SIZE)
        biases = builders.gather(bias_table, add_input("bias_indices", "i32", row_count, block_count), 0)
        biases = builders.reshape(biases, (row_count, block_count * BLOCK_SIZE))
        logits = builders.elementwise(Op.ADD, logits, builders.slice_axis(biases, 1, range(self.vocab_size)))
        is_allowed = unpack_bitmasks(add_input("token_bitmasks", "i32", row_count, block_count), self.vocab_size)
        logits = builders.elementwise(Op.WHERE, is_allowed, logits, MASKED_LOGIT)
        token = create_sample_node(
            logits, add_input("settings", "f32", row_count, 4), add_input("rng_states", "i32", row_count, 2)
        )
        outputs = {"next": token, **(_build_logprob_outputs(raw_logits, token) if self.has_logprobs else {})}
        debug_info = DebugInfo("sample", SourceLocation("sampler", 1, ""))
        return Graph(inputs, outputs, debug_info=dict.fromkeys(sort_topologically(outputs.values()), debug_info))


def create_logits_state(row_count: int, vocab_size: int) -> Node:
    """Return the state through which the model's plan passes its logits to the sampler's."""
    return create_node(Op.STATE, (), (row_count, vocab_size), "f32", NameAttributes(f"logits of {row_count}"))


def _build_logprob_outputs(logits: Node, sampled_ids: Node) -> dict[str, Node]:
    """Return the output nodes for `read_logprobs`, including the blocks of `logits` with the largest maxima.

    Those blocks contain the top logprobs, which the host selects.
    """
    row_count, vocab_size = logits.shape
    block_maxima = compute_block_maxima(logits)
    block_count = block_maxima.shape[1]
    row_max = builders.reshape(builders.reduce(ReductionKind.MAX, block_maxima), (row_count, 1))
    exp_sum = builders.reduce(
        ReductionKind.SUM, builders.elementwise(Op.EXP, builders.elementwise(Op.SUBTRACT, logits, row_max))
    )
    block_order = scan_sort.argsort(builders.elementwise(Op.NEGATIVE, block_maxima))
    top_blocks = builders.slice_axis(block_order, 1, range(min(block_count, MAX_TOP_LOGPROBS)))

    def flatten_indices(indices: Node, row_length: int) -> Node:
        row_indices = builders.reshape(builders.iota(row_count), (row_count, 1))
        return builders.elementwise(Op.ADD, builders.elementwise(Op.MULTIPLY, row_indices, row_length), indices)

    sampled_ids = builders.elementwise(Op.MAXIMUM, sampled_ids, 0)  # an id is -1 in a row of non-finite logits
    token_indices = flatten_indices(builders.reshape(sampled_ids, (row_count, 1)), vocab_size)
    logit_blocks = builders.reshape(
        builders.split_into_blocks(logits, LOGIT_BLOCK_SIZE, MASKED_LOGIT), (row_count * block_count, LOGIT_BLOCK_SIZE)
    )
    return {
        "normalizers": builders.elementwise(
            Op.ADD, builders.reshape(row_max, (row_count,)), builders.elementwise(Op.LOG, exp_sum)
        ),
        "sampled_logits": builders.gather(builders.reshape(logits, (logits.size,)), token_indices, 0),
        "top_blocks": top_blocks,
        "top_block_logits": builders.gather(logit_blocks, flatten_indices(top_blocks, block_count), 0),
    }


def prepare_sampler_inputs(
    rows: Sequence[SamplingRow | None], row_count: int, vocab_size: int
) -> tuple[SamplerConfig, dict[str, Array]]:
    """Return the sampler plan's key and inputs. A missing or None row samples a token that is never read."""
    block_count = ceil_div(vocab_size, BLOCK_SIZE)
    settings = np.array([GREEDY_SETTINGS] * row_count, np.float32)
    rng_states = np.zeros((row_count, 2), np.int32)
    bitmasks = np.full((row_count, block_count), -1, np.int32)
    penalties: dict[int, tuple[float, int]] = {}
    biases: dict[int, float] = {}
    for index, row in enumerate(rows):
        if row is None:
            continue
        settings[index] = row.request.sampling_params.to_settings_row()
        rng_states[index] = row.request.seed % 2**31, row.position
        row_offset = index * block_count * BLOCK_SIZE
        biases |= {
            row_offset + token_id: bias for token_id, bias in _compute_biases(row.request, row.token_counts).items()
        }
        penalties[index] = row.request.sampling_params.repeat_penalty, row.seen_token_bits
        if row.token_bitmask is not None:  # an embedding may have more rows than the tokenizer has tokens
            bitmasks[index] = 0
            bitmasks[index, : len(row.token_bitmask)] = row.token_bitmask[:block_count]
    inputs = {"settings": settings, "rng_states": rng_states, "token_bitmasks": bitmasks}
    inputs |= pack_penalty_inputs(penalties, row_count, vocab_size)
    inputs["bias_table"], inputs["bias_indices"] = _build_bias_table(biases, row_count, block_count)
    has_logprobs = any(row and row.request.logprobs is not None for row in rows)
    return SamplerConfig(row_count, vocab_size, has_logprobs), inputs


def pack_penalty_inputs(rows: Mapping[int, tuple[float, int]], row_count: int, vocab_size: int) -> dict[str, Array]:
    """Return the arrays for `create_penalty_inputs`. `rows` has the penalty and the seen token bits, by row index."""
    word_count = ceil_div(vocab_size, BITMASK_WORD_BITS)
    penalties, bitmasks = np.ones((row_count, 1), np.float32), np.zeros((row_count, word_count), np.int32)
    for index, (penalty, token_bits) in rows.items():
        if penalty != 1:
            data = token_bits.to_bytes(max(4 * word_count, token_bits.bit_length() // 8 + 1), "little")
            penalties[index], bitmasks[index] = penalty, np.frombuffer(data, np.int32, word_count)
    return {"repetition_penalties": penalties, "seen_bitmasks": bitmasks}


def compute_max_rows(vocab_size: int, max_buffer_bytes: int) -> int:
    """Return how many rows of logits, padded to whole blocks, fit in one buffer. No sampling buffer is larger."""
    return max_buffer_bytes // (4 * BLOCK_SIZE * ceil_div(vocab_size, BLOCK_SIZE))


def _build_bias_table(biases: Mapping[int, float], row_count: int, block_count: int) -> tuple[Array, Array]:
    """Return the blocks that hold a bias, and each block's row in that table. The other blocks share a row of zeros.

    The keys of `biases` are flat indices into the logits, padded to whole blocks. The table is a prefix of the plan's
    `bias_table` input, so that only the rows in use are uploaded.
    """
    blocks, offsets = np.divmod(np.fromiter(biases, np.int64, len(biases)), BLOCK_SIZE)
    used_blocks, table_rows = np.unique(blocks, return_inverse=True)
    table = np.zeros((min(len(used_blocks) + 1, row_count * block_count), BLOCK_SIZE), np.float32)
    table[table_rows, offsets] = list(biases.values())
    indices = np.full(row_count * block_count, len(used_blocks), np.int32)
    indices[used_blocks] = np.arange(len(used_blocks))
    return table, indices.reshape(row_count, block_count)


def _compute_biases(request: Request, token_counts: Counter[int]) -> Mapping[int, float]:
    penalized_biases = {
        token_id: request.logit_bias.get(token_id, 0)
        - request.presence_penalty
        - request.frequency_penalty * occurrence_count
        for token_id, occurrence_count in token_counts.items()
    }
    return {**request.logit_bias, **penalized_biases}


def read_logprobs(outputs: Mapping[str, Array], row: int, top_count: int) -> TokenEvent:
    """Return the token sampled in `row`, with its logprob and the `top_count` top logprobs."""
    normalizer, logits = float(outputs["normalizers"][row]), outputs["top_block_logits"][row].ravel()
    token_ids = (outputs["top_blocks"][row][:, None] * LOGIT_BLOCK_SIZE + np.arange(LOGIT_BLOCK_SIZE)).ravel()
    top_logprobs = [
        (int(token_ids[index]), min(0.0, float(logits[index]) - normalizer))
        for index in np.lexsort((token_ids, -logits))[:top_count]
        if logits[index] > MASKED_LOGIT / 2
    ]
    logprob = min(0.0, float(outputs["sampled_logits"][row, 0]) - normalizer)
    return TokenEvent(int(outputs["next"][row]), logprob, top_logprobs)


def compute_logprobs(logits: Array, token_id: int, top_count: int) -> TokenEvent:
    """Return `token_id` with its logprob and the `top_count` top logprobs, from one row of `logits` on the host."""
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    if not top_count:
        return TokenEvent(token_id, float(logprobs[token_id]))
    candidate_ids = np.argpartition(-logprobs, min(top_count, len(logits) - 1))[:top_count].tolist()
    top_ids = sorted(candidate_ids, key=lambda top_id: (-logprobs[top_id], top_id))
    return TokenEvent(token_id, float(logprobs[token_id]), [(top_id, float(logprobs[top_id])) for top_id in top_ids])
