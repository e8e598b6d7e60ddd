"""Measurements behind the figures in docs/. Run them from the repository root with `python -m`."""
