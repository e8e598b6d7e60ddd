"""Checks vision-language families against their originals' uncached forward. `tests/sweep.py` runs it.

`images(before, after, seed)` gives a prompt with one image.
"""

import torch

from tests.helpers import gap, in_chunks, random_ids
from tests.tiny_vlms import IMAGE, followed_by, padded_batch, text_inputs

PLAN = {"buckets": {"size": 16, "chunk": 7}}
"""Every image is cut by a chunk, or is longer than one."""


def words(length, seed=0):
    return text_inputs(random_ids(1, length, seed).clamp(max=IMAGE - 1))


def original(model, inputs):
    return model(**inputs, use_cache=False).logits[0]


def mixed_chunks_error(images, model, fast):
    """Text, an image, single tokens, a second image and more text, all through one cache."""
    parts = [words(4), images(), words(1, 1), words(1, 2), images(0, 2, seed=1), words(12, 3)]
    cache, whole = fast.new_cache(), parts[0]
    got = torch.cat([fast(**part, cache=cache).logits[0] for part in parts])
    for part in parts[1:]:
        whole = followed_by(whole, part)
    return gap(got, original(model, whole))


def two_rows(images):
    return [images(11, 6, seed=2), images(2, 4, seed=3)]


def padded_rows_error(images, model, fast):
    rows, cache, more = two_rows(images), fast.new_cache(2), words(10)
    prompt = fast(**padded_batch(rows), cache=cache).logits
    got = torch.cat([prompt, in_chunks(fast, more["input_ids"].repeat(2, 1), [1, 1], cache=cache)], 1)
    expected = [original(model, followed_by(row, more)) for row in rows]
    return max(gap(own[-len(wanted) :], wanted) for own, wanted in zip(got, expected, strict=True))


def generate_error(images, model, fast, steps=5):
    rows = two_rows(images)
    options = {"suppress_tokens": [IMAGE], "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    result = fast.generate(**padded_batch(rows), max_new_tokens=steps, **options)
    said, got = result.sequences[:, None, -steps:-1], torch.stack(result.logits, 1)
    expected = [
        original(model, followed_by(row, text_inputs(own)))[-steps:] for row, own in zip(rows, said, strict=True)
    ]
    return gap(got, torch.stack(expected))


def largest_error(images, model, fast):
    return max(check(images, model, fast) for check in (mixed_chunks_error, padded_rows_error, generate_error))
