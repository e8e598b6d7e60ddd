"""What the processor of any tiny vision-language model would give for an image, found by trying the known layouts."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor

from tests.family_settings import IMAGE, IMAGE_END, IMAGE_START
from tests.helpers import byte_tokenizer
from tests.tiny_families import tiny_family

TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
"""Like many that come with a processor, it drops a content that is a plain string."""
_GRID = torch.tensor([[1, 4, 6]])
_PLACES = torch.cartesian_prod(torch.arange(4), torch.arange(4)).flip(1)[None]
_SHAPES = [(1, 3, 16, 16), (1, 1, 3, 16, 16), (1, 2, 3, 16, 16), (1, 3, 64, 64), (1, 16, 48)]
_SHAPES += [(24, 96), (24, 48), (24, 3, 4, 4), (6, 2, 4, 4, 3), (1, 3, 32, 32), (1, 1, 4, 3, 16, 16), (24, 8, 8, 3)]
_STRIP = (1, 3, 4, 64)
_BESIDE = {
    "image_grid_thw": _GRID,
    "image_grid_hw": _GRID[:, 1:],
    "image_merge_sizes": torch.tensor([2]),
    "image_sizes": torch.tensor([[16, 16]]),
    "spatial_shapes": torch.tensor([[4, 4]]),
    "target_sizes": torch.tensor([[4, 4]]),
    "image_position_ids": _PLACES,
    "image_token_pooling": torch.arange(16).view(4, 4),
    "image_grids": torch.tensor([[2, 2, 0, 0]]),
    "aspect_ratio_ids": torch.tensor([[1]]),
    "aspect_ratio_mask": torch.ones(1, 1, 4, dtype=torch.long),
    "image_num_crops": torch.tensor([1]),
}
_MASKS = [torch.ones(1, 16, dtype=torch.long), torch.ones(1, 1, dtype=torch.bool)]
_COUNTS = [16, 6, 4, 1, *range(2, 150)]


@dataclass(frozen=True)
class Layout:
    pixels: dict[str, tuple[int, ...]]
    beside: dict[str, Tensor]
    marks: tuple[str, ...]
    """The arguments that say which tokens stand for an image."""
    count: int

    def __call__(self, before: int = 5, after: int = 9, seed: int = 0) -> dict[str, Tensor]:
        """`before` tokens of text, one image, and `after` more."""
        generator = torch.Generator().manual_seed(seed)
        pixels = {name: torch.randn(shape, generator=generator) for name, shape in self.pixels.items()}
        text = torch.randint(3, IMAGE, (before + after,), generator=generator).tolist()
        ids = torch.tensor([[*text[:before], IMAGE_START, *[IMAGE] * self.count, IMAGE_END, *text[before:]]])
        marks = {name: (ids == IMAGE).long() for name in self.marks}
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **pixels, **self.beside, **marks}


def _layouts(model: Any) -> Iterator[list[Layout]]:
    taken = inspect.signature(model.forward).parameters
    marks = tuple(name for name in taken if name.endswith("token_type_ids"))
    names = [name for name in ("pixel_values", "high_res_pixel_values") if name in taken]
    beside = {name: x for name, x in _BESIDE.items() if name in taken}
    masks = [beside | {"pixel_attention_mask": mask} for mask in _MASKS if "pixel_attention_mask" in taken]
    in_frames = beside | {"image_position_ids": torch.nn.functional.pad(_PLACES, (1, 0))}
    for given in (beside, *masks, {}, in_frames):
        for shape in [_STRIP] if "target_sizes" in taken else _SHAPES:
            yield [Layout(dict.fromkeys(names, shape), given, marks, count) for count in _COUNTS]


@torch.no_grad()
def image_layout(model: Any) -> Layout:
    """The first with which the model runs, and in which other pixels change the last token's logits."""
    failures = []
    for layouts in _layouts(model):
        for layout in layouts:
            inputs = layout()
            other = inputs | {name: layout(seed=1)[name] for name in layout.pixels}
            try:
                first, second = (model(**x, use_cache=False).logits[0, -1] for x in (inputs, other))
            except Exception as error:
                failures.append(f"{layout.pixels} {error!r:.200}")
                if not any(word in str(error).lower() for word in ("token", "placeholder", "shape mismatch")):
                    break
            else:
                if (first - second).abs().max() > 1e-3:
                    return layout
    raise LookupError(list(dict.fromkeys(failures)))


def tiny_vlm(family: str, **overrides: Any) -> Any:
    """The overrides are those of its decoder."""
    return tiny_family(family, "vision", text_config=overrides)


def tiny_llava() -> Any:
    """For `llava_processor`."""
    return tiny_family("llava", "vision", image_token_index=259, text_config={"vocab_size": 260})


def llava_processor() -> Any:
    tokenizer = byte_tokenizer(chat_template=None)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    images = transformers.CLIPImageProcessorPil(**sizes)
    return transformers.LlavaProcessor(images, tokenizer, patch_size=4, chat_template=TEMPLATE)


@cache
def _layout_of(family: str) -> Layout:
    return image_layout(tiny_vlm(family))


def image_inputs(family: str, before: int = 5, after: int = 9, seed: int = 0) -> dict[str, Tensor]:
    return _layout_of(family)(before, after, seed)


def _is_by_token(name: str) -> bool:
    return name in ("input_ids", "attention_mask") or name.endswith("token_type_ids")


def _joined(name: str, parts: list[dict[str, Tensor]], in_one_row: bool) -> Tensor:
    """Images lie along the first axis, unless a row has an axis of images or all patches lie in one strip."""
    own = [part for part in parts if name in part]
    pixels = own[0]["pixel_values"]
    if name == "pixel_values" and "target_sizes" in own[0]:
        axis = -1
    else:
        axis = int(in_one_row and pixels.dim() == 5 and len(pixels) == 1 and "image_sizes" not in own[0])
    return torch.cat([part[name] for part in own], axis)


def padded_batch(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Rows as one batch, padded on the left. A row may have no image."""
    width, batch = max(row["input_ids"].shape[1] for row in rows), {}
    for name in {name for row in rows for name in row}:
        if _is_by_token(name):
            own = [row.get(name, 0 * row["input_ids"]) for row in rows]
            batch[name] = torch.cat([torch.nn.functional.pad(x, (width - x.shape[1], 0)) for x in own])
        else:
            batch[name] = _joined(name, rows, in_one_row=False)
    return batch


def text_inputs(ids: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def followed_by(inputs: dict[str, Tensor], later: dict[str, Tensor]) -> dict[str, Tensor]:
    """One row that goes on with more tokens, which may bring images of their own."""
    joined = {}
    for name in inputs | later:
        if _is_by_token(name):
            joined[name] = torch.cat([part.get(name, 0 * part["input_ids"]) for part in (inputs, later)], 1)
        else:
            joined[name] = _joined(name, [inputs, later], in_one_row=True)
    return joined
