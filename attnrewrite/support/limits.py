"""The largest sizes, counts and lengths that we take. Each is far above real use; docs/cli.md lists them."""

import re
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from attnrewrite.errors import Error, InputError

MOST_TOKENS = 2**29
"""A length, window, bucket or position. Two of them add up within 32 bits."""
MOST_NEW_TOKENS = 2**24
"""Tokens to generate in one call."""
MOST_TIMED_TOKENS = 2**24
"""Prompt tokens in one batch of `bench`."""
MOST_COMPARED_TOKENS = 2**18
"""The length for `verify` and `search`, which hold every token's logits."""
MOST_ROWS = 2**16
"""Rows in a batch, beams included."""
MOST_REPEATS = 2**16
"""Timed steps and other repeats."""
MOST_SAMPLES = 2**20
"""Pieces of text to calibrate on."""
MOST_RANKS = 2**10
MOST_TEMPERATURE = 1000.0
MOST_TEXT_BYTES = 2**30
MOST_SETTINGS_BYTES = 2**24
"""A plan, or a file that a plan names."""
MOST_PROMPT_LENGTH = 2**24
"""The characters or token ids of one request to the engine."""
MOST_STOPS = 64
MOST_STOP_LENGTH = 1024
MOST_LOGPROBS = 100
"""The likeliest tokens to report beside each one."""
MOST_SCHEMA_BYTES = 2**17
MOST_SCHEMA_SECONDS = 1
"""The processor time in which a schema must compile."""
MOST_MESSAGES = 2**12
"""In one talk. Some chat templates take time in the square of it."""
MOST_CACHE_BYTES = 2**48

# Those of images, which docs/models.md lists.
MOST_IMAGE_FILE_BYTES = 2**27
MOST_IMAGE_BYTES = 2**23
"""In a `data:` URL, once its base64 is decoded."""
MOST_IMAGE_PIXELS = 2**25
MOST_ASPECT_RATIO = 200
MOST_IMAGES = 16
"""In one request to the engine."""
MOST_PROMPT_PIXELS = 2**26
MOST_IMAGE_PROMPT_TOKENS = 2**15
"""In a request with images, for which the model may build a mask of tokens by tokens."""

# The server's, which docs/serving.md lists. They are closer to real use, since its clients share one machine.
MOST_BODY_BYTES = 2**22
MOST_IMAGE_BODY_BYTES = 2**24
"""For a model that takes images."""
MOST_OPEN_REQUESTS = 2**10
MOST_CHOICES = 128
"""The prompts of one request times its `n`."""
MOST_SERVED_PROMPT_TOKENS = 2**22
"""The tokens of one request's prompts times its `n`."""
MOST_SERVED_NEW_TOKENS = 2**15
MOST_SERVED_LOGPROBS = 2**21
"""In one answer, alternatives included."""
MOST_BIASES = 2**12
MOST_TOOLS = 128
MOST_UNREAD_TOKENS = 2**14
"""What waits for the client of a stream, beyond what the socket holds."""
MOST_HELD_BYTES = 2**29
"""What the open requests hold, in their bodies, their tokens and their log probabilities."""
MOST_HEADER_SECONDS = 20
MOST_STALLED_SECONDS = 60
"""For a whole body to come, and for a client to take some of its answer."""

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([KMGT])(i)?)?B?", re.IGNORECASE | re.ASCII)
_SHORT_LENGTH = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([KM])", re.IGNORECASE | re.ASCII)


def check_count(
    name: str, value: Any, most: int, least: int = 1, error: type[Error] = InputError, alternative: str = ""
) -> int:
    """`value` as an int, or an error that names it and its range."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if whole and least <= int(value) <= most:
        return int(value)
    raise error(f"{name} is {_shown(value)}; use a whole number from {least} to {most:,}{alternative}")


def expanded_length(value: Any) -> Any:
    """32,768 for "32k", and 1,048,576 for "1m". Anything else stays as it is."""
    if isinstance(value, str) and (found := _SHORT_LENGTH.fullmatch(value.strip())):
        length = Fraction(found[1]) * (2**10 if found[2] in "kK" else 2**20)
        return int(length) if length.denominator == 1 else value
    return value


def check_number(name: str, value: Any, least: float, most: float) -> float:
    """`value` as a float, or an error that names it and its range."""
    if isinstance(value, Real) and not isinstance(value, bool) and value <= most and not value < least:
        return float(value)
    raise InputError(f"{name} is {_shown(value)}; use a number from {least:g} to {most:g}")


def check_bytes(name: str, value: int | str) -> int:
    """A number of bytes, from an int or from a text such as "2GiB" or "1.5 GB"."""
    size: Any = value
    if isinstance(value, str) and (found := _SIZE.fullmatch(value.strip())):
        number, prefix, binary = found.groups("")
        size = int(float(number) * (1024 if binary else 1000) ** ("", *"KMGT").index(prefix.upper()))
    return check_count(name, size, MOST_CACHE_BYTES, alternative=", or a size such as 512MiB or 2GB")


def _shown(value: Any) -> str:
    # Python refuses to print an integer of thousands of digits.
    return "a number of over 30 digits" if isinstance(value, int) and abs(value) >= 10**30 else repr(value)
