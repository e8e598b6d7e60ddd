"""Between messages with images and a processor's output."""

import copy
import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import ProcessorMixin

from attnrewrite.errors import InputError
from attnrewrite.hf.control_tokens import ESCAPED, ControlTokens
from attnrewrite.hf.text import Message, escaped_chat, message, render_chat

_FOR_TEXT = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", "labels", "logits_to_keep"),
    *("cache", "past_key_values", "use_cache", "return_dict", "output_attentions", "output_hidden_states"),
    "output_router_logits",
}
_TEXT_AS_PARTS = (
    "{%- set given = namespace(turns=[]) -%}{%- for turn in messages -%}"
    "{%- set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content -%}"
    "{%- set given.turns = given.turns + [dict(turn, content=parts)] -%}"
    "{%- endfor -%}{%- set messages = given.turns -%}"
)
"""Goes before a template that takes a message's content only as a list of parts."""


@dataclass(frozen=True, eq=False)
class ImagePrompt:
    """A processor's output for one row."""

    tokens: tuple[int, ...]
    inputs: Mapping[str, Any]
    """All the rest, such as `pixel_values`."""

    @classmethod
    def of(cls, output: Mapping[str, Any]) -> "ImagePrompt":
        inputs = {name: value for name, value in output.items() if value is not None}
        ids, mask = inputs.pop("input_ids", None), inputs.pop("attention_mask", None)
        if not isinstance(ids, Tensor) or ids.dim() != 2 or len(ids) != 1 or ids.is_floating_point():
            raise InputError('a processor\'s output must hold one prompt, and be made with return_tensors="pt"')
        if mask is not None and not mask.all():
            raise InputError("a processor's output must hold one prompt, with no padding")
        return cls(tuple(ids[0].tolist()), inputs)

    def __len__(self) -> int:
        return len(self.tokens)


def image_arguments(model: nn.Module) -> frozenset[str]:
    """The arguments of a vision-language model's forward that a language model lacks. For that, there are none."""
    inner = getattr(model, "get_base_model", lambda: model)()  # An adapter's wrapper passes them on unnamed.
    parameters = inspect.signature(inner.forward).parameters.values()
    names = {x.name for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)}
    return frozenset(names - _FOR_TEXT if "pixel_values" in names else ())


def takes_images(processor: Any) -> bool:
    return isinstance(processor, ProcessorMixin) and getattr(processor, "image_processor", None) is not None


def tokenizer_of(processor: Any) -> Any:
    """A processor's tokenizer, with the processor's chat template. A tokenizer is its own."""
    if not isinstance(processor, ProcessorMixin):
        return processor
    tokenizer = copy.copy(processor.tokenizer)
    template = tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    if isinstance(template, str) and not _shows_text(tokenizer, template):
        tokenizer.chat_template = _TEXT_AS_PARTS + template
    return tokenizer


def _shows_text(tokenizer: Any, template: str) -> bool:
    with suppress(InputError):
        return len({render_chat(tokenizer, [message("user", text)], template) for text in "12"}) > 1
    return False


def with_images(turn: Message, images: Sequence[Any]) -> Message:
    """A turn of text, with these decoded images before it."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": turn["content"]}]
    return turn | {"content": parts} if images else turn


def images_in(talk: Sequence[Message]) -> list[Any]:
    contents = (turn["content"] for turn in talk if isinstance(turn.get("content"), list))
    return [part["image"] for content in contents for part in content if part["type"] == "image"]


def encode_talk(processor: Any, control: ControlTokens, talk: Sequence[Message], /, **options: Any) -> ImagePrompt:
    """The prompt for a reply to a talk with decoded images.

    The processor's own `apply_chat_template` would load whatever a part or an option names, so it is not used.
    """
    tokenizer, text = control.tokenizer, escaped_chat(control, talk, **options)
    other = escaped_chat(control, list(map(_without_images, talk)), **options)
    if text == other or "'type': 'image'" in text:
        raise InputError("the chat template does not write out images. Use the one that came with the processor.")
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    if not ESCAPED.search(text):
        return encode_text(processor, text, images_in(talk), special=not has_start)
    # The processor gets an end token in place of each control token of the messages, which is put back as text.
    end, as_text = tokenizer.eos_token or "\0", control.as_text()
    places = re.findall(f"{ESCAPED.pattern}|{re.escape(end)}", text, re.DOTALL)
    prompt = encode_text(processor, ESCAPED.sub(lambda _: end, text), images_in(talk), special=not has_start)
    if prompt.tokens.count(tokenizer.eos_token_id) != len(places):
        raise InputError("this model's processor cannot take a control token as text. Leave it out of the messages.")
    runs = iter(places)
    spelt = [as_text(run) if x == tokenizer.eos_token_id and (run := next(runs)) else [x] for x in prompt.tokens]
    return _respelt(prompt, spelt)


def _respelt(prompt: ImagePrompt, spelt: Sequence[Sequence[int]]) -> ImagePrompt:
    """With several tokens in place of some. What the processor gave for each token is repeated."""

    def stretched(value: Any) -> Any:
        is_by_token = isinstance(value, Tensor) and value.shape == (1, len(prompt)) and not value.is_floating_point()
        return value.repeat_interleave(value.new_tensor(list(map(len, spelt))).long(), 1) if is_by_token else value

    inputs = {name: stretched(value) for name, value in prompt.inputs.items()}
    return ImagePrompt(tuple(token for tokens in spelt for token in tokens), inputs)


def _without_images(turn: Message) -> Message:
    if not isinstance(turn.get("content"), list):
        return turn
    parts = [part for part in turn["content"] if part["type"] != "image"]
    return turn | {"content": parts or [{"type": "text", "text": ""}]}


def encode_text(processor: Any, text: str, images: Sequence[Any], special: bool = True) -> ImagePrompt:
    """`text` holds the processor's mark for each image."""
    options = {} if special else {"add_special_tokens": False}
    try:
        output = processor(text=[text], images=[list(images)], return_tensors="pt", **options)
    except Exception as error:  # Each processor has checks of its own.
        cause = " ".join(str(error).split())[:300] or "its marks for images do not match the images"
        raise InputError(f"the model's processor does not take this prompt: {cause}") from None
    return ImagePrompt.of(output)
