"""Runs a lowered graph: the cache, buckets, chunked prefill and padding."""
