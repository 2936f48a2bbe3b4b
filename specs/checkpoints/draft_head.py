"""A GGUF file that holds only a model's draft head, which llama.cpp's converter names `mtp-*.gguf`."""

from dataclasses import replace
from difflib import SequenceMatcher

from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.gguf import open_gguf
from specs.support.errors import UserError

HEAD_FILE_PREFIX = "mtp-"


def find_head_file(model: Checkpoint) -> Checkpoint | None:
    """Return the head file beside `model` that has its signature, or None. Prefer the most similar file name."""
    if model.format != "gguf":
        return None
    heads = []
    for path in sorted(model.path.parent.glob(f"{HEAD_FILE_PREFIX}*.gguf")):
        try:
            heads.append(open_gguf(path))
        except (UserError, OSError):  # a damaged file must not stop the model from running
            continue
    return max(
        (head for head in heads if _get_signature(head) == _get_signature(model)),
        key=lambda head: SequenceMatcher(None, head.path.name, model.path.name).ratio(),
        default=None,
    )


def merge_head_file(model: Checkpoint, head: Checkpoint) -> Checkpoint:
    """Return `model` with the layer of `head`, and with its metadata, which counts that layer."""
    if _get_signature(head) != _get_signature(model):
        raise UserError(f"{head.path.name} is the draft head of another model than {model.path.name}")
    layer_tensors = {name: tensor for name, tensor in head.tensors.items() if name.startswith("blk.")}
    return replace(model, metadata={**model.metadata, **head.metadata}, tensors={**model.tensors, **layer_tensors})


def _get_signature(checkpoint: Checkpoint) -> tuple[object, ...]:
    """Return the format, the architecture, the width, and the layer count without draft layers."""
    architecture = checkpoint.architecture
    width, *counts = (
        checkpoint.metadata.get(f"{architecture}.{key}", 0)
        for key in ("embedding_length", "block_count", "nextn_predict_layers")
    )
    layer_count = counts[0] - counts[1] if all(type(count) is int for count in counts) else None
    return checkpoint.format, architecture, width, layer_count
