"""Tensor parallelism: the process group, the analysis behind the parallel pass, and loading one rank's weights."""
