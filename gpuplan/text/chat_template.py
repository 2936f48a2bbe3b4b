"""Renders a checkpoint's chat template, which is untrusted code.

Jinja's sandbox blocks access to Python, but not infinite loops or large allocations. The template therefore runs in a
child process with time and memory limits, which starts on first use and is reused.
"""

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from specs.support.errors import UserError

TIME_LIMIT_SECONDS = 1.0  # of CPU time; real templates render in milliseconds
SOURCE_CHARACTERS_PER_SECOND = 10_000  # extends the time limit for compiling a long template
MAX_COMPILE_SECONDS = 20
CHARACTERS_PER_SECOND = 1 << 20  # extends the time limit for a long conversation
MAX_ADDED_CHARACTERS = 1 << 20  # output allowed beyond twice the size of the messages
DEFAULT_VARIABLES = {"tools": None, "documents": None, "add_generation_prompt": True}
RENDERER_PATH = Path(__file__).with_name("template_renderer.py")


class ChatTemplate:
    """A Jinja chat template. `variables` are the special tokens that it may refer to, such as `bos_token`.

    `tool_use_source` replaces `source` for a conversation that has tools.
    """

    def __init__(self, source: str, variables: Mapping[str, str], tool_use_source: str | None = None) -> None:
        self.source = source
        self._tool_use_source = tool_use_source or source
        self._variables = variables
        self._lock = threading.Lock()
        self._renderer: _RendererProcess | None = None

    def render(self, messages: Sequence[Mapping[str, Any]], /, **template_kwargs: Any) -> str:
        """Return `messages` as text, ending with the generation prompt. `template_kwargs` are extra variables."""
        if self._requires_content_parts:
            messages = [
                {**message, "content": [{"type": "text", "text": text}]}
                if isinstance(text := message["content"], str)
                else message
                for message in messages
            ]
        return self._render_messages(messages, template_kwargs)

    @cached_property
    def _requires_content_parts(self) -> bool:
        """Some templates that accept images silently omit a content that is a string."""
        if "image" in self.source:
            with suppress(UserError):
                return "probe" not in self._render_messages([{"role": "user", "content": "probe"}], {})
        return False

    def _render_messages(self, messages: Sequence[Mapping[str, Any]], template_kwargs: Mapping[str, Any]) -> str:
        message_size = len(json.dumps([messages, template_kwargs]))
        source = self._tool_use_source if template_kwargs.get("tools") else self.source
        compile_seconds = min(len(source) / SOURCE_CHARACTERS_PER_SECOND, MAX_COMPILE_SECONDS)
        timeout_seconds = TIME_LIMIT_SECONDS + compile_seconds + message_size / CHARACTERS_PER_SECOND
        request = {
            "source": source,
            "variables": {**DEFAULT_VARIABLES, **self._variables, **template_kwargs, "messages": messages},
            "timeout_seconds": timeout_seconds,
            "max_characters": MAX_ADDED_CHARACTERS + 2 * message_size,
        }
        with self._lock:
            # Reuse the process only after a complete reply, so that a later call never reads a stale one.
            renderer, self._renderer = self._renderer, None
            if renderer is None or not renderer.is_running():
                renderer = _RendererProcess()
            reply = renderer.send_request(request)
            self._renderer = renderer if reply else None
        match reply:
            case {"text": str(text)}:
                return text
            case {"rejection": reason}:
                raise UserError(f"The model's chat template rejected the messages: {reason}")
        cause = reply.get("error", f"timed out after {timeout_seconds:.1f} s of CPU time")
        raise UserError(f"The model's chat template failed: {cause}. Use a raw prompt, or another checkpoint.")


class _RendererProcess:
    """The child process, which is killed when this object is garbage collected."""

    def __init__(self) -> None:
        # Run by path, so that it does not import gpuplan; -P keeps this directory out of its sys.path.
        self._process = subprocess.Popen(
            [sys.executable, "-P", RENDERER_PATH],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        weakref.finalize(self, _kill_process, self._process)

    def is_running(self) -> bool:
        return self._process.poll() is None

    def send_request(self, request: Mapping[str, Any]) -> dict[str, str]:
        """Return the reply to `request`, or an empty dict if the process exited."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        line = self._process.stdout.readline()
        return dict(json.loads(line)) if line.endswith(b"\n") else {}


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
