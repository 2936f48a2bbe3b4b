"""Reports the weights whose format no kernel reads, and which are therefore stored dequantized on the device."""

import math
from collections import Counter
from typing import NamedTuple

from planner.layouts.quantization_formats import QUANT_FORMATS
from planner.plan.physical_plan import Plan
from specs.checkpoints.checkpoint import NUMPY_DTYPE_BY_FORMAT
from specs.checkpoints.factored import FactoredTensor
from specs.ir.graph import ConstantAttributes, sort_topologically
from specs.ir.opcodes import Op

NATIVE_FORMATS = frozenset({*QUANT_FORMATS, *NUMPY_DTYPE_BY_FORMAT, "BF16"})


class DequantizedWeights(NamedTuple):
    format: str
    file_bytes: int
    device_bytes: int


def summarize_dequantized_weights(plan: Plan) -> list[DequantizedWeights]:
    """Return the file and device sizes of the dequantized weights of `plan`, with one entry per format."""
    values = [buffer.value for buffer in plan.buffers if buffer.value]
    weights = sort_topologically(
        value.get_attributes(ConstantAttributes).expression if value.op is Op.CONSTANT else value for value in values
    )
    file_bytes: Counter[str] = Counter()
    device_bytes: Counter[str] = Counter()
    for tensor in {node.tensor for node in weights if node.op is Op.WEIGHT}:
        is_merged = isinstance(tensor, FactoredTensor) and tensor.factors.base.format in QUANT_FORMATS
        stored_tensor = tensor.factors.base if isinstance(tensor, FactoredTensor) else tensor
        if is_merged or stored_tensor.format not in NATIVE_FORMATS:
            file_bytes[stored_tensor.format] += stored_tensor.nbytes
            device_bytes[stored_tensor.format] += 4 * math.prod(tensor.shape)
    return [
        DequantizedWeights(format_name, file_bytes[format_name], device_bytes[format_name])
        for format_name in sorted(file_bytes)
    ]
