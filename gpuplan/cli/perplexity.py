"""The `perplexity` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpuplan.cli import options
from gpuplan.cli.model_options import ModelOptions, add_model_options
from gpuplan.support.console import show_count_progress
from specs.support.formatting import format_count


@add_model_options()
def perplexity(
    model_options: ModelOptions,
    file: Annotated[Path, Argument(metavar="FILE", help="UTF-8 text, or - for standard input.")],
    max_chunk_count: Annotated[int | None, Option("--chunks", min=1, metavar="N", help="By default all.")] = None,
) -> None:
    """Measure perplexity on a text, as llama-perplexity does, in chunks of --context tokens (by default 512)."""
    text = options.read_text(None if file == Path("-") else file).replace("\r\n", "\n")
    model = model_options.load_model()
    from gpuplan.diagnostics.perplexity import DEFAULT_CHUNK_LENGTH, Perplexity, compute_losses, split_into_chunks

    chunk_length = min(model_options.context or DEFAULT_CHUNK_LENGTH, model.runner.max_context_length)
    chunks = split_into_chunks(model.tokenizer, text, chunk_length)[:max_chunk_count]
    losses = []
    with show_count_progress("Chunks", 0, len(chunks)) as advance_progress:
        for chunk in chunks:
            losses += compute_losses(model.engine, chunk)
            advance_progress(1)
    result = Perplexity.from_losses(losses)
    print(
        f"Perplexity {result.value:.4f} ± {result.standard_error:.4f}, over {result.scored_token_count:,} tokens "
        f"in {format_count(len(chunks), 'chunk')} of {len(chunks[0]):,}"
    )
