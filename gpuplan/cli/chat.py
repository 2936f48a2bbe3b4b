"""The `chat` command."""

import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from gpuplan.cli import options
from gpuplan.cli.model_options import ModelOptions, add_model_options
from gpuplan.support.console import log_message
from specs.support.errors import UserError

if TYPE_CHECKING:
    from gpuplan.api.chat import ChatSession

HELP_TEXT = """Ctrl-C stops a reply, and a trailing \\ continues the line. /image FILE attaches an image.
/clear resets the conversation, /trim removes the oldest turns, /undo the last one, and /exit or Ctrl-D exits."""
COMMAND_PATTERN = re.compile(r"/[\w?-]+([ \t].*)?")  # a path with a second slash is not a command
CONTEXT_FULL_SUGGESTION = "/trim removes the oldest turns, /clear removes all, and --context sets the size."


@add_model_options()
def chat(
    model_options: ModelOptions,
    system_prompt: options.SystemOption = None,
    max_tokens: options.MaxTokensOption = None,
    temperature: options.TemperatureOption = None,
    top_k: options.TopKOption = None,
    top_p: options.TopPOption = None,
    min_p: options.MinPOption = None,
    repeat_penalty: options.RepeatPenaltyOption = None,
    seed: options.SeedOption = None,
    output_syntax: options.OutputSyntaxOption = None,
) -> None:
    """Chat with a model."""
    model = model_options.load_model()
    from gpuplan.api.chat import ChatSession

    sampling = model.default_sampling.override(temperature, top_k, top_p, min_p, repeat_penalty)
    session = ChatSession(model, system_prompt, sampling, seed, max_tokens, output_syntax)
    session.engine.warm_up(sampling)
    for message in _read_terminal_messages() if sys.stdin.isatty() else _read_piped_messages():
        match message.strip():
            case "":
                pass
            case "/exit" | "/quit":
                return
            case "/help":
                log_message(HELP_TEXT)
            case "/clear":
                session.messages.clear()
                session.attached_images.clear()
                log_message("The conversation was cleared.")
            case "/undo" if session.attached_images:
                session.attached_images.clear()
                log_message("The attached images were removed.")
            case "/undo":
                del session.messages[-2:]
                log_message(f"Turns left: {len(session.messages) // 2}.")
            case "/trim":
                log_message(f"Turns removed: {session.trim_history()}. Turns left: {len(session.messages) // 2}.")
            case command if command.split(maxsplit=1)[0] == "/image":
                _attach_image(session, command.removeprefix("/image").strip())
            case command if COMMAND_PATTERN.fullmatch(command):
                log_message(f"Unknown command {command}. To send it as a message, start it with //.\n{HELP_TEXT}")
            case text if text.startswith("//") and COMMAND_PATTERN.fullmatch(text[1:]):
                _print_reply(session, text[1:])
            case _:
                _print_reply(session, message)


def _attach_image(session: "ChatSession", argument: str) -> None:
    try:
        if not argument:
            raise UserError("/image requires a file, as in /image photo.jpg")
        session.attach_image(_parse_path(argument))
    except UserError as error:
        if not sys.stdin.isatty():  # the next reply would silently lack the image
            raise
        log_message(f"error: {error}")
    else:
        log_message(f"Images in the next message: {len(session.attached_images)}.")


def _parse_path(text: str) -> Path:
    """Return the path in `text`, without the quotes or escaped spaces that a terminal adds to a dropped file."""
    is_quoted = text[0] == text[-1] in "'\""
    return Path(text[1:-1] if is_quoted else text.replace("\\ ", " "))


def _print_reply(session: "ChatSession", message: str) -> None:
    from gpuplan.engine.request import CacheFullError
    from gpuplan.text.tokenizer import ContextFullError

    is_reasoning = False

    def write_reasoning(chunk: str) -> None:
        nonlocal is_reasoning
        is_reasoning = True
        typer.secho(chunk, nl=False, err=True, dim=True)

    def write_text(chunk: str) -> None:
        nonlocal is_reasoning
        if is_reasoning:
            is_reasoning = False
            log_message("\n")
        print(chunk, end="", flush=True)

    try:
        with _defer_interrupts() as is_interrupted:
            session.generate_reply(message, write_text, is_interrupted, write_reasoning)
    except (ContextFullError, CacheFullError) as error:
        if not sys.stdin.isatty():  # later replies would silently lack this turn
            raise UserError(f"{error}{'; increase --context' * isinstance(error, ContextFullError)}") from None
        log_message(f"Not sent: {error}. {CONTEXT_FULL_SUGGESTION} The up arrow recalls the message.")
        return
    except UserError as error:
        if session.engine.failure or not sys.stdin.isatty():
            raise
        log_message(f"error: {error}")
        return
    print(flush=True)
    if is_interrupted() and not sys.stdin.isatty():  # piped input has no interactive user to continue
        raise KeyboardInterrupt
    if session.is_context_full:
        log_message(
            f"The context of {session.engine.usable_context_length:,} tokens is full. {CONTEXT_FULL_SUGGESTION}"
        )


@contextmanager
def _defer_interrupts() -> Iterator[Callable[[], bool]]:
    """Record SIGINT instead of raising it, and yield a function that returns whether it was received.

    A KeyboardInterrupt during a step would leave the KV cache in an undefined state.
    """
    received_signals: list[int] = []
    previous_handler = signal.signal(signal.SIGINT, lambda signal_number, _: received_signals.append(signal_number))
    try:
        yield lambda: bool(received_signals)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _read_terminal_messages() -> Iterator[str]:
    """Yield messages from the terminal. A multi-line paste is one message."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession(output=create_output(always_prefer_tty=True))
    log_message(HELP_TEXT)
    while True:
        try:
            message = session.prompt("> ")
            while message.endswith("\\"):
                message = f"{message[:-1]}\n{session.prompt('. ')}"
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        yield message


def _read_piped_messages() -> Iterator[str]:
    """Yield one message per line of standard input. A trailing backslash continues the line."""
    message = ""
    for line in sys.stdin.buffer:
        try:
            message += line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise UserError("standard input is not UTF-8 text; save it as UTF-8") from None
        if message.endswith("\\"):
            message = f"{message[:-1]}\n"
        else:
            yield message
            message = ""
    yield message
