"""Tokenizers, chat templates, output parsers and grammars."""
