"""Turns a model into a functional aten graph of one sequence, with no cache and no padding."""
