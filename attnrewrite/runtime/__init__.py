"""Runs a lowered graph: steps, warm-up, loading, and noticing that the model has changed."""
