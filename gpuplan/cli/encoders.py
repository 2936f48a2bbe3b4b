"""The `embed` and `rerank` commands, and the output of image classification."""

import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gpuplan.cli import options
from gpuplan.cli.model_options import SPECULATION_OPTIONS, ModelOptions, add_model_options
from gpuplan.support.console import log_message, show_count_progress

if TYPE_CHECKING:
    from gpuplan.api.model import Model

FileArgument = Annotated[Path | None, Argument(metavar="[FILE]", help="UTF-8 text. By default standard input.")]
TruncateOption = Annotated[bool, Option("--truncate", help="Truncate lines that exceed the token limit.")]


@add_model_options("context", "cache_type", "plan", *SPECULATION_OPTIONS)
def embed(
    model_options: ModelOptions,
    file: FileArgument = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .npy or .npz file for the vectors.")] = None,
    truncate: TruncateOption = False,
) -> None:
    """Embed each line of text, and print one JSON list per line."""
    from gpuplan.inputs.array_files import validate_output_path, write_outputs

    if output:
        validate_output_path(output, (".npy", ".npz"))
    embedder = model_options.load_model().embedder
    token_ids = embedder.tokenize_texts(_read_lines(file), truncate)
    with show_count_progress("Lines", 0, len(token_ids)) as advance_progress:
        vectors = embedder.embed_token_ids(token_ids, advance_progress)
    if output:
        write_outputs(output, {"embeddings": vectors})
        log_message(f"Wrote f32{list(vectors.shape)} to {output}")
        return
    for vector in vectors:
        sys.stdout.write(f"[{', '.join(map(str, vector))}]\n")


@add_model_options("context", "cache_type", "plan", *SPECULATION_OPTIONS)
def rerank(
    model_options: ModelOptions,
    query: Annotated[str, Argument(metavar="QUERY", help="The text that each line is compared with.")],
    file: FileArgument = None,
    top: Annotated[int | None, Option("--top", min=1, metavar="N", help="Print only the N best lines.")] = None,
    truncate: TruncateOption = False,
) -> None:
    """Score each line of text against a query, and print one JSON object per line, best first."""
    reranker = model_options.load_model().reranker
    documents = _read_lines(file)
    pairs = reranker.tokenize_pairs(query, documents, truncate)
    with show_count_progress("Lines", 0, len(pairs)) as advance_progress:
        scores = reranker.score_pairs(pairs, advance_progress)
    for index in (-scores).argsort(kind="stable")[:top].tolist():
        print(json.dumps({"index": index, "score": float(str(scores[index])), "text": documents[index]}))


def _read_lines(file: Path | None) -> list[str]:
    if file in (None, Path("-")) and sys.stdin.isatty():
        log_message("Enter one text per line, then press Ctrl-D.")
    # Only \n, \r\n and \r end a line; splitlines() would also split at a form feed.
    lines = io.StringIO(options.read_text(None if file == Path("-") else file), newline=None)
    return [line.removesuffix("\n") for line in lines]


def print_labels(model: "Model", images: Sequence[Path], label_count: int) -> None:
    for image, labels in zip(images, model.classify(images, label_count), strict=True):
        if len(images) > 1:
            print(image)
        for label, probability in labels:
            print(f"{probability:7.2%}  {label}")
