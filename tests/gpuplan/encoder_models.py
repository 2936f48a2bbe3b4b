"""Tiny BERT directories with random weights and a word-level tokenizer."""

from tokenizers import Tokenizer, models, pre_tokenizers, processors

from benchmarks.support.encoder_checkpoints import TINY_CONFIGS, write_model_directory

WORDS = ["[UNK]", "[CLS]", "[SEP]", *"abcdefg"]
CROSS_ENCODER_CONFIG = {**TINY_CONFIGS["MiniLM"], "id2label": {"0": "LABEL_0"}}


def write_bert_directory(directory, config=TINY_CONFIGS["MiniLM"]):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens(WORDS[:3])
    # Published tokenizer files contain such settings, which must be ignored.
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=5)
    tokenizer.save(str(directory / "tokenizer.json"))
    return write_model_directory(directory, config)
