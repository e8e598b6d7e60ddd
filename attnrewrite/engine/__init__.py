"""Answers many requests at once, from one pool of memory."""
