"""Turns a plan, and the files that it names, into passes for one model."""
