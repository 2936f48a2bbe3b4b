"""Grammar-constrained decoding with llguidance."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from types import SimpleNamespace
from typing import Any

import numpy as np

from executors.interface import Array
from gpuplan.text.tokenizer import Tokenizer
from specs.support.errors import UserError

try:
    import llguidance
except ModuleNotFoundError:
    raise UserError("structured output requires llguidance: pip install 'gpuplan[structured]'") from None

# Token forcing would require an encoder that adds no prefix space and does not normalize.
LLGUIDANCE_OPTIONS = '%llguidance {"no_forcing": true}\n'
# With flexible whitespace, a model can generate spaces indefinitely instead of the next required token.
JSON_WHITESPACE_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
SPECIAL_TOKEN_PREFIX = b"\xff"  # llguidance's prefix for a token that no text matches
ANY_TEXT = "/(?s:.*)/"
MAX_CACHED_MATCHERS = 8  # an agent sends the same tools with every request


def quote_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def build_json_rule(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """Return the Lark expression for `schema`. If `lenient`, ignore keywords that cannot be enforced."""
    if not isinstance(schema, Mapping) or not isinstance(schema_options := schema.get("x-guidance", {}), Mapping):
        raise UserError('the JSON Schema must be an object, such as {"type": "object"}')
    options = {**JSON_WHITESPACE_OPTIONS, "lenient": lenient, "coerce_one_of": lenient, **schema_options}
    try:
        return f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}"
    except (TypeError, ValueError) as error:
        raise UserError(f"the schema is not JSON: {error}") from None


def build_json_grammar(schema: Mapping[str, Any]) -> str:
    return f"start: {build_json_rule(schema)}"


def relax_schema(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return `schema` for a lenient rule, without unsupported regular expressions, or None if it is still invalid."""

    def is_valid_schema(candidate: Mapping[str, Any]) -> bool:
        return not llguidance.LLMatcher.validate_grammar(f"start: {build_json_rule(candidate, lenient=True)}")

    def remove_patterns(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return list(map(remove_patterns, value)) if isinstance(value, list) else value
        pattern = value.get("pattern")
        is_unsupported = isinstance(pattern, str) and not is_valid_schema({"type": "string", "pattern": pattern})
        return {key: remove_patterns(item) for key, item in value.items() if not (key == "pattern" and is_unsupported)}

    relaxed_schema: dict[str, Any] = remove_patterns(schema)
    return relaxed_schema if is_valid_schema(relaxed_schema) else None


class GrammarMatcher:
    """The grammar state of one request. The output must match at least one of the matchers.

    The matchers are separate because a lexer does not backtrack: it would drop one of two alternatives with a common
    prefix.
    """

    is_active = True

    def __init__(self, matchers: Sequence[llguidance.LLMatcher]) -> None:
        self._matchers = matchers

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher([matcher.deep_copy() for matcher in self._matchers])

    def compute_token_bitmask(self) -> Array:
        masks = [np.frombuffer(matcher.compute_bitmask(), np.int32) for matcher in self._matchers]
        _raise_matcher_errors(self._matchers)
        return reduce(np.bitwise_or, masks)

    def accept_token(self, token_id: int) -> None:
        accepting_matchers = [matcher for matcher in self._matchers if matcher.try_consume_tokens([token_id])]
        _raise_matcher_errors(self._matchers)
        if not accepting_matchers:
            raise UserError("no token in the vocabulary is a valid continuation under the schema")
        self._matchers = accepting_matchers


class GrammarCompiler:
    """Compiles grammars for one vocabulary. It may be shared between threads."""

    def __init__(self, tokenizer: Tokenizer, get_token_bytes: Callable[[int], bytes] | None = None) -> None:
        stop_ids = sorted(token_id for token_id in tokenizer.stop_token_ids if token_id < tokenizer.vocab_size)
        if not stop_ids:
            raise UserError("the model has no stop token, so its output cannot be constrained to a schema")
        get_bytes = get_token_bytes or tokenizer.get_token_bytes
        tokens = [
            (token_id not in stop_ids and get_bytes(token_id)) or SPECIAL_TOKEN_PREFIX + b"<[%d]>" % token_id
            for token_id in range(tokenizer.vocab_size)
        ]
        wrapper = llguidance.TokenizerWrapper(
            _Vocabulary(tokens=tokens, eos_token_id=stop_ids[0], bos_token_id=None, encode=tokenizer.encode)
        )
        self._vocabulary = llguidance.LLTokenizer(wrapper, eos_token=stop_ids)
        self._byte_token_ids = {token[0]: token_id for token_id, token in enumerate(tokens) if len(token) == 1}
        self._get_initial_matcher = lru_cache(MAX_CACHED_MATCHERS)(self._create_matcher)

    def compile_matcher(self, *grammars: str) -> GrammarMatcher:
        """Return a matcher for one output, which may follow any of the Lark `grammars`."""
        return self._get_initial_matcher(*grammars).copy()

    def encode_bytes(self, data: bytes) -> list[int]:
        """Return one token per byte of `data`. Raise UserError if the vocabulary lacks one."""
        if missing_bytes := set(data) - self._byte_token_ids.keys():
            raise UserError(f"the vocabulary has no token for the byte {min(missing_bytes):#04x}")
        return [self._byte_token_ids[byte] for byte in data]

    def _create_matcher(self, *grammars: str) -> GrammarMatcher:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = GrammarMatcher(
            [
                llguidance.LLMatcher(self._vocabulary, LLGUIDANCE_OPTIONS + grammar, log_level=0, limits=limits)
                for grammar in grammars
            ]
        )
        matcher.compute_token_bitmask()  # rejects an invalid schema before generation starts
        return matcher


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return list(self.encode(text.decode()))


def _raise_matcher_errors(matchers: Sequence[llguidance.LLMatcher]) -> None:
    for matcher in matchers:
        if matcher.is_error():
            # Remove the positions and source lines of the generated Lark grammar.
            cause = re.sub(r"^at \d+\(\d+\): |\n +\d+ \|.*", "", matcher.get_error(), flags=re.DOTALL)
            raise UserError(f"the schema cannot be enforced: {' '.join(cause.split())[:300]}")
