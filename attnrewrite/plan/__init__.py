"""Checks a plan's keys, and reads the files that a plan names."""
