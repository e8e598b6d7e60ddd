import warnings
from contextlib import ExitStack
from functools import cache

import pytest


@pytest.fixture(scope="package")
def served_under():
    """One server for each plan, shared by the tests."""
    from tests.serve.harness import serving

    with ExitStack() as stack:
        yield cache(lambda plan: stack.enter_context(serving(plan)))


@pytest.fixture
def server(served_under, capture_each_model_once):
    return served_under("dense")


@pytest.fixture
def endless(served_under, capture_each_model_once):
    """Under a window with sinks, an answer can go on for longer than any test."""
    return served_under("sinks")


@pytest.fixture(autouse=True)
def _text_completions_are_meant():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)  # The openai client's whole message.
