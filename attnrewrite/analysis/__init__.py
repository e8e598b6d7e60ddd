"""Proofs about a captured graph: its positions, how it mixes tokens, and how it divides among ranks."""
