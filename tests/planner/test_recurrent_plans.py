"""Plans for four layers of Qwen3.5-4B: three of gated DeltaNet, and one of attention."""

from dataclasses import replace

import pytest

from gpuplan.api.model import Model
from gpuplan.runtime.executable_cache import ExecutableCache
from planner.autotune.calibration_workloads import create_synthetic_checkpoint
from planner.compiler import CompileOptions, compile_graph
from specs.binding.model_registry import find_bundled_spec
from tests.planner import test_portability
from tests.planner.test_portability import H100, MINIMAL

WIDTH, FFN, VOCAB_SIZE, LAYER_COUNT = 2560, 9216, 248320, 4
METADATA = {
    "block_count": LAYER_COUNT, "embedding_length": WIDTH, "feed_forward_length": FFN, "vocab_size": VOCAB_SIZE,
    "context_length": 262144, "rope.dimension_count": 64, "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.head_count": 16, "attention.head_count_kv": 4, "attention.key_length": 256, "ssm.conv_kernel": 4,
    "ssm.group_count": 16, "ssm.state_size": 128, "ssm.time_step_rank": 32, "ssm.inner_size": 4096,
}  # fmt: skip
COMMON_SHAPES = {
    "attn_norm.weight": (WIDTH,), "post_attention_norm.weight": (WIDTH,),
    "ffn_gate.weight": (FFN, WIDTH), "ffn_up.weight": (FFN, WIDTH), "ffn_down.weight": (WIDTH, FFN),
}  # fmt: skip
DELTA_NET_SHAPES = {
    "attn_qkv.weight": (8192, WIDTH), "attn_gate.weight": (4096, WIDTH), "ssm_out.weight": (WIDTH, 4096),
    "ssm_alpha.weight": (32, WIDTH), "ssm_beta.weight": (32, WIDTH), "ssm_dt.bias": (32,), "ssm_a": (32,),
    "ssm_conv1d.weight": (8192, 4), "ssm_norm.weight": (128,),
}  # fmt: skip
ATTENTION_SHAPES = {
    "attn_q.weight": (8192, WIDTH), "attn_k.weight": (1024, WIDTH), "attn_v.weight": (1024, WIDTH),
    "attn_q_norm.weight": (256,), "attn_k_norm.weight": (256,), "attn_output.weight": (WIDTH, 4096),
}  # fmt: skip


@pytest.fixture(scope="module")
def model():
    shapes = {"token_embd.weight": (VOCAB_SIZE, WIDTH), "output_norm.weight": (WIDTH,)}
    for layer, mixer_shapes in enumerate([DELTA_NET_SHAPES] * 3 + [ATTENTION_SHAPES]):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in (COMMON_SHAPES | mixer_shapes).items()}
    tensors = {name: (shape, "Q4_K" if shape[1:] > (4,) else "F32") for name, shape in shapes.items()}
    checkpoint = replace(create_synthetic_checkpoint(tensors, **METADATA), architecture="qwen35")
    return Model(
        "qwen35", find_bundled_spec(checkpoint), checkpoint, ExecutableCache(None, CompileOptions(), None), None
    )


@pytest.fixture(scope="module", params=[pytest.param(H100, marks=pytest.mark.slow), MINIMAL], ids=["h100", "minimal"])
def plans(request, model):
    return [compile_graph(model.create_workload(tokens).graph, request.param) for tokens in (1, 96)]


test_shaders_avoid_banned_pattern = test_portability.test_shaders_avoid_banned_pattern
test_plans_respect_device_limits = test_portability.test_plans_respect_device_limits


@pytest.mark.slow
def test_recurrent_layer_decodes_in_as_few_dispatches_as_attention_layer(model):
    variants = [dispatch.kernel.variant for dispatch in compile_graph(model.create_workload().graph, H100).dispatches]
    assert variants.count("recurrence") == 3
    assert len(variants) <= 5 * LAYER_COUNT + 3
