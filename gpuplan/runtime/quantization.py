"""Chooses the tensors that `--quantize` converts, by how the model's graph reads them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from planner.layouts.quantization_formats import QUANT_BLOCK_SIZE, QUANT_FORMATS
from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.factored import FactoredTensor
from specs.checkpoints.quantized import LazyQuantizedTensor
from specs.ir.graph import Graph, Node, find_users, sort_topologically, strip_reshapes
from specs.ir.opcodes import Op
from specs.parser.syntax_tree import Declaration, Spec, WeightDeclaration

QUANTIZATION_FORMATS = ("q8_0", "q4_0")
LM_HEAD_FORMAT = "Q8_0"  # errors in the logits directly affect the sampled token


def quantize_model(spec: Spec, checkpoint: Checkpoint, graph: Graph, target_format: str) -> tuple[Spec, Checkpoint]:
    """Return the model with its matrices quantized to `target_format`. `graph` is the model's graph at any sizes."""
    users = find_users(graph.list_nodes())
    weights = [node for node in users if node.op is Op.WEIGHT]
    # Routers stay unquantized, because small errors in their scores select different experts.
    router_names = _find_final_matmul_weights(
        node.args[1] for node in users if node.op is Op.GATHER and strip_reshapes(node.args[0]).op is Op.WEIGHT
    )
    lm_head_names = _find_final_matmul_weights(graph.outputs.values()) if spec.is_language_model else set()
    excluded_names = router_names | {node.tensor.name for node in weights if not _is_read_by_rows(node, users)}
    transposable_names = {
        node.tensor.name
        for node in weights
        if len(node.shape) == 2
        and all(user.op is Op.TRANSPOSE and _is_read_by_rows(user, users) for user in users[node])
    }
    tensors = dict(checkpoint.tensors)

    def quantize_tensor(tensor_name: str, transposed: bool = False) -> None:
        tensors[tensor_name] = LazyQuantizedTensor.from_tensor(
            tensors[tensor_name], LM_HEAD_FORMAT if tensor_name in lm_head_names else target_format, transposed
        )

    def quantize_transposed_weight(declaration: Declaration) -> Declaration:
        """Quantize the tensors of a transposed `declaration`, transposing on load, because blocks run along rows."""
        if not isinstance(declaration, WeightDeclaration) or checkpoint.format not in declaration.transposed_formats:
            return declaration
        patterns = declaration.tensor_names.get(checkpoint.format, ())
        names = [name for name in tensors if any(fnmatchcase(name, f"*{pattern}") for pattern in patterns)]
        if not names or any(
            name not in transposable_names - router_names or tensors[name].format in QUANT_FORMATS for name in names
        ):
            return declaration
        for name in names:
            quantize_tensor(name, transposed=True)
        return replace(declaration, transposed_formats=())

    spec = replace(
        spec,
        declarations={name: quantize_transposed_weight(declaration) for name, declaration in spec.declarations.items()},
    )
    for tensor in {node.tensor.name: node.tensor for node in weights}.values():
        is_quantized = tensor.format in QUANT_FORMATS or isinstance(tensor, FactoredTensor)
        if tensor.name not in excluded_names and not is_quantized:
            stacked_names = (tensor.name.replace("#", str(index)) for index in range(len(tensors)))
            for name in [tensor.name] if tensor.name in tensors else filter(tensors.__contains__, stacked_names):
                if tensors[name].shape[-1] % QUANT_BLOCK_SIZE == 0:
                    quantize_tensor(name)
    return spec, replace(checkpoint, tensors=tensors)


def _is_read_by_rows(matrix: Node, users: Mapping[Node, list[Node]]) -> bool:
    """Return whether only matmuls and row gathers, which read whole quantization blocks, use `matrix`."""

    def is_row_reader(user: Node) -> bool:
        if user.op is Op.RESHAPE:
            return _is_read_by_rows(user, users)
        if user.op is Op.GATHER:
            return user.axis == 0
        return user.op is Op.MATMUL and user.args[0] is not matrix

    has_whole_blocks = (
        len(matrix.shape) > 1 and matrix.size > matrix.shape[-1] and matrix.shape[-1] % QUANT_BLOCK_SIZE == 0
    )
    return has_whole_blocks and all(map(is_row_reader, users[matrix]))


def _find_final_matmul_weights(values: Iterable[Node]) -> set[str]:
    """Return the tensor names of the weights of the last matmuls on the paths to `values`."""
    roots = list(values)
    downstream_nodes = sort_topologically(roots, lambda node: node.op is Op.MATMUL)
    matmuls = [
        node
        for node in [*roots, *(arg for consumer in downstream_nodes for arg in consumer.args)]
        if node.op is Op.MATMUL
    ]
    weight_operand_nodes = sort_topologically((node.args[1] for node in matmuls), lambda node: node.op is Op.MATMUL)
    return {node.tensor.name for node in weight_operand_nodes if node.op is Op.WEIGHT}
