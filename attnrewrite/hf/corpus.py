"""The text that a tool works on, as token ids."""

from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.errors import InputError
from attnrewrite.hf.loading import tokenizer_on_disk
from attnrewrite.hf.text import encode

_CHARACTERS_A_TOKEN = 16
"""More than any tokenizer averages, so that a huge text is cut before it is tokenized."""


def token_ids(text: str | Tensor, model: nn.Module, tokenizer: Any, most: int) -> Tensor:
    """At most `most` ids, from a string or from ids in any shape."""
    if isinstance(text, str):
        tokenizer = tokenizer or tokenizer_on_disk(model)
        if tokenizer is None:
            raise InputError("the model's tokenizer was not found. Pass tokenizer=, or token ids in place of the text.")
        start = text.lstrip("\ufeff").replace("\r\n", "\n")[: most * _CHARACTERS_A_TOKEN]
        text = torch.tensor(encode(tokenizer, start) if start.strip() else [], dtype=torch.long)
    if not isinstance(text, Tensor) or text.is_floating_point():
        raise InputError("the text must be a string or a tensor of token ids")
    if text.numel() < 2:
        raise InputError("the text is empty, or a single token. Give a few pages like those that the model will read.")
    return text.flatten()[:most].long().cpu()


def built_in_text() -> str:
    """Python's language reference, which every installation has."""
    from pydoc_data.topics import topics

    return "\n\n".join(topics[name] for name in sorted(topics))
