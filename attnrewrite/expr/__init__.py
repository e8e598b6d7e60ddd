"""Expressions of a score, a head and two positions, and bounds on them. Nothing here knows of graphs."""
