"""The KV cache: its pages and their allocator, the `Cache` that users hold, and saved files."""
