"""Passes a conversation's images through its chat template and the tokenizer.

A message's content stays a string, in which a numbered reference stands for each image. Only the template sees content
parts. Its marker for each image then becomes that reference again, and finally the image's tokens.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from gpuplan.text.chat_history import Message
from gpuplan.text.escaping import ESCAPE_MARKER
from specs.support.errors import UserError

REFERENCE_START, REFERENCE_END = "\ufdd3", "\ufdeb"  # noncharacters
REFERENCE_PATTERN = re.compile(f"({REFERENCE_START}[0-9]{{1,9}}{REFERENCE_END})")
IMAGE_ROLES = ("user", "tool")

Markup = Sequence[str | int]  # text whose special tokens count, and the lengths of runs of image tokens


class ImageMarkups(NamedTuple):
    marker: str  # what the chat template writes for an image
    placeholder_id: int  # the token id of an image token
    markups: Sequence[Markup]  # what replaces the marker of each image


class ImageRun(NamedTuple):
    """Consecutive image tokens of a prompt."""

    image_index: int
    run_index: int  # within the image's markup
    position: int


def create_user_message(text: str, images: Sequence[Any]) -> Message:
    """Return a message with `images` before `text`, the order in which most models are trained."""
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def extract_images(messages: Sequence[Mapping[str, Any]]) -> tuple[list[Message], list[Any]]:
    """Return `messages` with a string in place of each list of content parts, and the source of each image."""
    sources: list[Any] = []
    flat_messages = []
    for message in messages:
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, str):
            message = {**message, "content": _escape_references(content)}
        elif isinstance(content, list | tuple):
            previous_count = len(sources)
            message = {**message, "content": _join_parts(content, sources)}
            if len(sources) > previous_count and message.get("role") not in IMAGE_ROLES:
                raise UserError("Only a user message or a tool's result may contain an image.")
        flat_messages.append(message)
    return flat_messages, sources  # type: ignore[return-value]  # `Tokenizer.render_chat` rejects other types


def _escape_references(text: str) -> str:
    return text.replace(REFERENCE_START, REFERENCE_START + ESCAPE_MARKER)


def _join_parts(parts: Sequence[Any], sources: list[Any]) -> str:
    """Append the images of `parts` to `sources`, and return the content. A line break separates adjacent texts."""
    content, separator = "", ""
    for part in parts:
        match part:
            case {"type": "text", "text": str(text)}:
                content, separator = content + separator + _escape_references(text), "\n"
            case {"type": "image", "image": source} | {"type": "image_url", "image_url": {"url": source}}:
                content, separator = f"{content}{REFERENCE_START}{len(sources)}{REFERENCE_END}", ""
                sources.append(source)
            case _:
                raise UserError(
                    'A content part must be {"type": "text", "text": TEXT}, {"type": "image", "image": IMAGE} '
                    'or {"type": "image_url", "image_url": {"url": URL}}.'
                )
    return content


def render_with_images(render: Callable[[Sequence[Message]], str], messages: Sequence[Message], marker: str) -> str:
    """Return the rendered `messages`, with each image's reference where the template writes `marker` for it."""
    references = [reference for message in messages for reference in REFERENCE_PATTERN.findall(_get_text(message))]
    part_messages, pieces = list(map(_split_content, messages)), []
    with suppress(UserError):
        pieces = render(part_messages).split(marker)
    if len(pieces) != len(references) + 1:  # many templates expect only text in a tool's result
        pieces = render(
            [
                {**message, "content": REFERENCE_PATTERN.sub(lambda _: marker, _get_text(message))}
                if message["role"] == "tool"
                else part_message
                for message, part_message in zip(messages, part_messages, strict=True)
            ]
        ).split(marker)
    if len(pieces) != len(references) + 1:
        raise UserError(
            f"The chat template wrote {marker} {len(pieces) - 1} times for {len(references)} images. "
            "Use a checkpoint whose template accepts images."
        )
    return "".join(piece + reference for piece, reference in zip(pieces, [*references, ""], strict=True))


def _get_text(message: Message) -> str:
    return content if isinstance(content := message["content"], str) else ""


def _split_content(message: Message) -> Message:
    texts = REFERENCE_PATTERN.split(_get_text(message))
    parts = [
        {"type": "image"} if index % 2 else {"type": "text", "text": text} for index, text in enumerate(texts) if text
    ]
    return {**message, "content": parts} if len(texts) > 1 else message


def expand_images(
    text: str, images: ImageMarkups, encode_text: Callable[[str, bool], list[int]]
) -> tuple[list[int], list[ImageRun]]:
    """Return the token ids of the rendered chat `text`, and the runs of image tokens among them.

    `encode_text` takes each text between the runs, and whether that text starts the prompt.
    """
    token_ids: list[int] = []
    runs: list[ImageRun] = []
    pending_text, *pieces = REFERENCE_PATTERN.split(text)
    if sorted(image_indices := [int(reference[1:-1]) for reference in pieces[::2]]) != [*range(len(images.markups))]:
        raise UserError(f"The prompt must refer to each image once. Remove the character U+{ord(REFERENCE_START):X}.")
    for image_index, following_text in zip(image_indices, pieces[1::2], strict=True):
        run_indices = count()
        for piece in (*images.markups[image_index], following_text):
            if isinstance(piece, str):
                pending_text += piece
                continue
            token_ids += encode_text(pending_text, not runs)
            runs.append(ImageRun(image_index, next(run_indices), len(token_ids)))
            token_ids += [images.placeholder_id] * piece
            pending_text = ""
    return token_ids + encode_text(pending_text, not runs), runs
