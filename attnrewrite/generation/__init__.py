"""Decoding with our cache: transformers' `generate`, and streams."""
