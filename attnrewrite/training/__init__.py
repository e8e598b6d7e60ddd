"""Runs whole sequences with no cache: to train, and to show what happens inside."""
