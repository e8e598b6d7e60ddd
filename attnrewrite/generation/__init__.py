"""Decoding with our cache: transformers' `generate`, streams and replies."""
