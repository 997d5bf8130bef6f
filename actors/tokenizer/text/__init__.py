"""Tokenization, detokenization, chat templates and grammars."""
