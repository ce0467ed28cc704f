"""Tokenizers, weights, adapters and the backend protocol."""
