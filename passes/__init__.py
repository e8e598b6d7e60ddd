"""Passes: values that each make one visible change to the attention graph."""
