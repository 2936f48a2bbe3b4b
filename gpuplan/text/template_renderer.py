"""The child process of `chat_template.py`. It reads one JSON request per line, and writes one JSON reply per line."""

import faulthandler
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MEMORY_LIMIT_BYTES = 384 << 20
MAX_REASON_CHARACTERS = 300
WALL_TIME_FACTOR = 30  # on a busy machine, this process may get a small share of a core


class TemplateRaisedError(Exception):
    """The template rejected the messages by calling `raise_exception`."""


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def raise_exception(reason: object) -> NoReturn:
    raise TemplateRaisedError(reason)


def strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replace Jinja's built-in filter, which escapes HTML and Unicode and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    environment.filters["tojson"] = tojson
    environment.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)
    return environment.from_string(source)


def render_chat_template(source: str, variables: dict[str, Any], max_characters: int) -> dict[str, str]:
    chunks, character_count = [], 0
    try:
        template = compile_template(source)
        for chunk in template.generate(variables):
            character_count += len(chunk)
            if character_count > max_characters:
                return {"error": f"output exceeds {max_characters:,} characters"}
            chunks.append(chunk)
    except TemplateRaisedError as error:
        return {"rejection": str(error)[:MAX_REASON_CHARACTERS]}
    except MemoryError:
        return {"error": "out of memory"}
    except Exception as error:  # a template can raise any exception
        return {"error": f"{type(error).__name__}: {error}"[:MAX_REASON_CHARACTERS]}
    return {"text": "".join(chunks)}


def set_memory_limit() -> None:
    if sys.platform == "linux":  # other systems lack this limit or do not enforce it
        import resource

        inherited_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if inherited_limit == resource.RLIM_INFINITY or inherited_limit > MEMORY_LIMIT_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))


@contextmanager
def limit_time(cpu_seconds: float) -> Iterator[None]:
    """Terminate the process if the block exceeds `cpu_seconds`. Neither timer needs the GIL to do so."""
    faulthandler.dump_traceback_later(cpu_seconds * WALL_TIME_FACTOR, exit=True)
    if sys.platform != "win32":  # which has no CPU timer
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    yield
    faulthandler.cancel_dump_traceback_later()
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    set_memory_limit()
    for line in sys.stdin.buffer:
        request = json.loads(line)
        with limit_time(request["timeout_seconds"]):
            reply = render_chat_template(request["source"], request["variables"], request["max_characters"])
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
