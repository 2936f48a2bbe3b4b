"""The `run`, `bench` and `tokenize` commands."""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gpuplan.cli import encoders, options
from gpuplan.cli.model_options import ModelOptions, Speculation, add_model_options
from gpuplan.support.console import log_message
from specs.support.errors import UserError

if TYPE_CHECKING:
    from gpuplan.api.model import Model


class TableFormat(StrEnum):
    text = "text"
    json = "json"


@add_model_options()
def run(
    model_options: ModelOptions,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="The prompt; - reads standard input.")] = None,
    prompt_option: Annotated[str | None, Option("--prompt", "-p", help="The prompt, as an option.")] = None,
    system_prompt: options.SystemOption = None,
    max_tokens: options.MaxTokensOption = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    temperature: options.TemperatureOption = None,
    top_k: options.TopKOption = None,
    top_p: options.TopPOption = None,
    min_p: options.MinPOption = None,
    repeat_penalty: options.RepeatPenaltyOption = None,
    seed: options.SeedOption = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="A stop string. May be repeated.")] = None,
    json_schema: Annotated[str | None, Option(metavar="FILE|JSON", help="Constrain the output to this schema.")] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An image for the prompt, or to classify. May be repeated.")
    ] = None,
    top: Annotated[int, Option(help="Labels to print per image.")] = 5,
    inputs: options.InputsOption = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .npz, .npy or .png file for the outputs.")] = None,
) -> None:
    """Generate text from a prompt, classify an image, or run a spec on arrays."""
    from gpuplan.inputs import array_files
    from gpuplan.text.chat_images import create_user_message

    if prompt is not None and prompt_option is not None:
        raise UserError("the prompt was given both as an argument and with -p; quote a prompt that has spaces")
    prompt = prompt_option if prompt is None else prompt
    if system_prompt is not None and (raw or prompt is None):
        raise UserError("--system requires a prompt, and cannot be combined with --raw")
    if output and prompt is None:
        array_files.validate_output_path(output)
    input_arrays = array_files.read_inputs(inputs or [])
    model = model_options.load_model(inputs=input_arrays)
    _warn_about_dequantized_weights(model)
    if image and model.spec.is_language_model:
        if prompt is None or raw:
            raise UserError("--image requires a prompt (-p TEXT), and cannot be combined with --raw")
    elif image:
        if prompt is not None or inputs or output:
            raise UserError("--image prints labels, and cannot be combined with -p, --input or --output")
        encoders.print_labels(model, image, top)
        return
    if model.spec.is_encoder and not inputs:
        raise UserError(f"{model.name} is an encoder: use `gpuplan embed` to compute text embeddings")
    if model.spec.is_reranker and not inputs:
        raise UserError(f"{model.name} is a cross-encoder: use `gpuplan rerank` to score documents")
    if model.spec.is_classifier and not inputs:
        raise UserError(f"{model.name} is an image classifier: pass an image with --image FILE")
    if prompt is None:
        _write_or_print_arrays(model(**input_arrays), output)
        return
    if inputs or output:
        raise UserError("a prompt generates text, and cannot be combined with --input or --output")
    text = options.read_text() if prompt == "-" else prompt
    schema = None if json_schema is None else _read_schema(json_schema)
    system_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    generation = model.generate(
        [*system_messages, create_user_message(text, image or ())] if system_prompt or image else text,
        max_tokens,
        raw=raw,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        seed=seed,
        stop=stop or (),
        json_schema=schema,
    )
    for chunk in generation:
        sys.stdout.write(chunk)
        sys.stdout.flush()
    print(flush=True)
    if schema is not None and generation.is_truncated:
        log_message("The output reached the token limit, so its JSON may be incomplete.")
    if generation.is_context_full:
        log_message(f"The context of {model.engine.usable_context_length:,} tokens is full; --context sets it.")
    device_name = model.executable_cache.device.gpu.adapter.name if model.executable_cache.device else "NumPy"
    rate_text = f" at {generation.tokens_per_second:,.1f} tokens/s" if generation.tokens_per_second else ""
    prompt_token_count, output_token_count = generation.prompt_token_count, len(generation.output_token_ids)
    drafted_count, accepted_count = generation.read_draft_counts()
    draft_text = f", {accepted_count:,} of {drafted_count:,} drafted tokens accepted" if drafted_count else ""
    count_text = f"{prompt_token_count:,} prompt tokens, {output_token_count:,} generated"
    log_message(f"{count_text}{rate_text}{draft_text}, on {device_name}")


def _write_or_print_arrays(arrays: Mapping[str, Any], output: Path | None) -> None:
    """Write `arrays` to `output`, or print them if `output` is None."""
    from gpuplan.inputs.array_files import write_outputs

    if output:
        write_outputs(output, arrays)
        log_message(f"Wrote {', '.join(f'{name}{list(array.shape)}' for name, array in arrays.items())} to {output}")
    else:
        for name, array in arrays.items():
            print(f"{name}: {array.dtype}{list(array.shape)}\n{array}")


def _read_schema(path_or_json: str) -> Any:
    text = path_or_json if path_or_json.lstrip().startswith("{") else options.read_text(Path(path_or_json).expanduser())
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"--json-schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise UserError(
            f'{path_or_json} must contain a JSON object, as in {{"type": "object"}}, got {type(schema).__name__}'
        )
    return schema


def _warn_about_dequantized_weights(model: "Model") -> None:
    """Warn about weight formats that are dequantized to F32, since a small file can then exhaust device memory."""
    from planner.explain.dequantized_weights import NATIVE_FORMATS

    if model.checkpoint and (
        unsupported_formats := {tensor.format for tensor in model.checkpoint.tensors.values()} - NATIVE_FORMATS
    ):
        log_message(
            f"No kernel reads {' or '.join(sorted(unsupported_formats))}. "
            "`gpuplan explain` reports the cost of dequantizing to F32."
        )


@add_model_options()
def bench(
    model_options: ModelOptions,
    prefill_tokens: Annotated[int, Option("--prompt", "-p", help="Tokens to prefill; 0 skips that test.")] = 512,
    decode_tokens: Annotated[int, Option("--generate", "-n", help="Tokens to generate; 0 skips that test.")] = 128,
    depth: options.DepthOption = 0,
    sequences: options.SequencesOption = 1,
    repeats: Annotated[int, Option("--repeats", "-r", help="Timed runs, after warming up.")] = 5,
    table_format: Annotated[TableFormat, Option("--format")] = TableFormat.text,
) -> None:
    """Measure prefill and decode speed, as llama-bench does."""
    speculate = model_options.speculate is Speculation.auto or model_options.draft is not None
    model = (model_options if speculate else replace(model_options, speculate=Speculation.off)).load_model()
    from gpuplan.diagnostics.bench import run_benchmark

    rows = run_benchmark(model.engine, prefill_tokens, decode_tokens, depth, sequences, repeats, speculate)
    if table_format == TableFormat.json:
        print(json.dumps(list(rows), indent=2))
        return
    for row in rows:
        test_name = row["test"] + f" at depth {depth}" * bool(depth) + f", {sequences} sequences" * (sequences > 1)
        print(f"{test_name:<12} {row['tokens_per_second']:>10,.1f} ± {row['deviation']:,.1f} tokens/s", flush=True)


def tokenize(source: options.ModelArgument) -> None:
    """Tokenize standard input and print a JSON list of token ids, without BOS."""
    from gpuplan.text.loader import load_tokenizer
    from specs.checkpoints.loader import open_checkpoint

    print(json.dumps(load_tokenizer(open_checkpoint(source)).encode(options.read_text())))
