"""The pre-tokenizer patterns of each byte-level BPE family. GGUF stores only the family's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizerConfig:
    """`patterns` are applied in order, each splitting the output of the previous one."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # encode a word that is in the vocabulary as one token, without applying merges
    add_bos: bool = False  # the default if the file has no add_bos_token


CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"


def _join_alternatives(*patterns: str) -> str:
    return "|".join(patterns)


def _build_word_pattern(digits: str, letters: str = r"\p{L}+", symbols: str = SYMBOLS) -> str:
    return _join_alternatives(CONTRACTION, WORD_PREFIX + letters, digits, symbols + r"[\r\n]*", WHITESPACE)


def _build_cased_word_pattern(digits: str, suffix: str = "") -> str:
    words = (f"{WORD_PREFIX}{UPPER}*{LOWER}+{suffix}", f"{WORD_PREFIX}{UPPER}+{LOWER}*{suffix}")
    return _join_alternatives(*words, digits, SYMBOLS + r"[\r\n/]*", WHITESPACE)


GPT2_PATTERN = _join_alternatives("'s|'t|'re|'ve|'m|'ll|'d", r" ?\p{L}+", r" ?\p{N}+", SYMBOLS, r"\s+(?!\S)")
DEEPSEEK_CODER_PATTERNS = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)
DEEPSEEK_V3_PATTERNS = (
    THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    _join_alternatives(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        WHITESPACE,
    ),
)

LLAMA3_PATTERN = _build_word_pattern(THREE_DIGITS)
QWEN35_PATTERN = _build_word_pattern(DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+")
O200K_PATTERN = _build_cased_word_pattern(THREE_DIGITS, suffix=f"{CONTRACTION}?")

_CONFIGS_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais exaone4 roberta-bpe modern-bert gigachat a.x-4.0 mellum trillion granite-docling "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizerConfig((GPT2_PATTERN,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizerConfig((DIGIT, GPT2_PATTERN)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": PreTokenizerConfig(
        (LLAMA3_PATTERN,), ignore_merges=True, add_bos=True
    ),
    "glm4 glm5": PreTokenizerConfig((LLAMA3_PATTERN,), ignore_merges=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizerConfig((LLAMA3_PATTERN,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan kormo f2llmv2 domyn-edge solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": PreTokenizerConfig((_build_word_pattern(DIGIT),)),
    "qwen35": PreTokenizerConfig((QWEN35_PATTERN,)),
    "qwen4": PreTokenizerConfig((QWEN35_PATTERN,), ignore_merges=True),
    "tekken pixtral nemotron-3.5-embed": PreTokenizerConfig(
        (_build_cased_word_pattern(DIGIT),), ignore_merges=True, add_bos=True
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizerConfig((O200K_PATTERN,)),
    "inkling2 granite-embed-multi-97m": PreTokenizerConfig((O200K_PATTERN,), ignore_merges=True),
    "deepseek-coder": PreTokenizerConfig(DEEPSEEK_CODER_PATTERNS),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizerConfig(DEEPSEEK_V3_PATTERNS),
    "falcon": PreTokenizerConfig((r"[\p{P}$+<=>^~|`]+", GPT2_PATTERN, "[0-9]{3}")),
}
PRE_TOKENIZER_CONFIGS = {name: config for names, config in _CONFIGS_BY_NAMES.items() for name in names.split()}
