"""What the kernels run on, and the tile sizes that suit it."""

import os
import shutil
import sysconfig
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from packaging.version import Version

from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir.specs import PAGE

WITH_WGMMA = (90, 100, 103)
"""The cards whose matrix products can read their operands from shared memory."""
MOST_SPLITS = 64
FEW_ROWS = 64
_SHARED_BYTES = {80: 166_912, 87: 166_912, 90: 232_448, 100: 232_448, 103: 232_448}
_LEAST_SHARED_BYTES = 101_376


@dataclass(frozen=True)
class Tiles:
    pairs: int
    """Of a token and a head."""
    keys: int
    """A divisor of PAGE, so that one entry of the page table serves a tile."""
    warps: int = 4
    stages: int = 3
    registers: int = 255
    """The most for a thread. Left to itself, ptxas sometimes spills to stay under a rounder number."""


@dataclass(frozen=True)
class Needs:
    """What an attention kernel needs registers for, beyond what a plain one does."""

    heavy: bool
    """Extra arithmetic on each tile."""
    many_registers: bool
    """The accumulator of an FP8 product with the values, or int4's halves."""
    sink_query: bool
    absorbed: bool
    """Each head's query and result are as wide as a latent."""


@dataclass(frozen=True)
class Target:
    capability: int | None
    """90 for sm_90. None is Triton's interpreter."""
    processors: int = 1
    card: str = ""
    """Its name, if the kernels run on one."""

    @property
    def interpreted(self) -> bool:
        return self.capability is None

    @property
    def runs_assembly(self) -> bool:
        """False in the interpreter, even where that is given the kernels for a card."""
        if self.interpreted or not torch.cuda.is_available():
            return not self.interpreted
        import triton

        return not triton.knobs.runtime.interpret

    @property
    def native_fp8(self) -> bool:
        """The interpreter has the type, but rounds to it wrongly."""
        return (self.capability or 0) >= 89

    def dot_dtype(self, dtype: torch.dtype) -> str:
        """The interpreter does bfloat16 arithmetic on the raw bits."""
        widen = self.interpreted and dtype == torch.bfloat16
        return "tl.float32" if widen else str(dtype).replace("torch", "tl")

    def output_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The interpreter truncates to bfloat16, so there torch does the last rounding."""
        return torch.float32 if self.interpreted and dtype == torch.bfloat16 else dtype

    def tiles(self, is_short: bool, size: int, dtype: torch.dtype, needs: Needs) -> Tiles:
        """For heads padded to `size`. They are chosen against spills, with `make kernel-check`, and not on a card."""
        if self.capability is None:
            return Tiles(16 if is_short else 128, PAGE)  # The interpreter pays by the step, hardly by the element.
        heavy = needs.heavy
        roomy = _SHARED_BYTES.get(self.capability, _LEAST_SHARED_BYTES) > _LEAST_SHARED_BYTES
        stages = 3 if roomy or size < 128 else 2
        if dtype == torch.float32:
            if size > 128:
                return Tiles(16, 16, 8, 1)
            has_few_pairs = is_short or size > 64 or (heavy and self.capability >= 100)
            return Tiles(16 if has_few_pairs else 32, 32, 8 if size > 64 else 4, 2)
        if is_short:
            if size > 128:
                return Tiles(16, 16 if heavy and size > 256 else 32, 8, stages)
            # Half the keys, and twice as many tiles on their way.
            return Tiles(16, 32, 4, 2 * stages - 1) if heavy and size > 64 else Tiles(16, 64, 4, stages)
        if needs.absorbed and size > 128:
            return Tiles(64 if self.capability in WITH_WGMMA else 32, 32 if roomy else 16, 8, 1)
        if size > 256:
            return Tiles(16, 16 if heavy else 32, 8, stages)
        if self.capability in WITH_WGMMA:
            return _tiles_with_wgmma(size, needs, self.capability == 90)
        return _tiles_before_wgmma(size, needs, stages)

    def product_tiles(self, rows: int, dtype: torch.dtype) -> Tiles:
        """For so many rows of one weight. `pairs` counts the rows and `keys` the outputs.

        Each tile of rows unpacks the weight again, so one holds them all while it can. Few outputs make many programs.
        """
        if self.capability is None:
            return Tiles(16 if rows <= 16 else 64, 128)
        if rows <= 16 or dtype == torch.float32:
            return Tiles(16, 32, 4, 4)
        return Tiles(64, 32, 4, 4) if rows <= FEW_ROWS else Tiles(64, 64, 8, 3)

    def splits(self, programs: int, keys: int, tiles: Tiles, is_short: bool) -> int:
        """Enough splits of the keys to fill each multiprocessor, which takes two programs for short rows.

        A split has at least a few tiles, and for wide rows many, since there its result is as large as several.
        """
        wanted, fewest_tiles = (2 * self.processors, 2) if is_short else (self.processors, 8)
        return max(1, min(wanted // programs, keys // (fewest_tiles * tiles.keys), MOST_SPLITS))


def _tiles_with_wgmma(size: int, needs: Needs, is_hopper: bool) -> Tiles:
    if size < 128:
        return Tiles(128, 64, 8, 3)
    if size > 128:
        return Tiles(64, 32, 8, 2 if needs.heavy else 3) if is_hopper else Tiles(64, 16, 8, 2)
    keys = 32 if needs.heavy or (needs.sink_query and not is_hopper) else 64
    return Tiles(64 if needs.many_registers else 128, keys, 8, 2 if needs.heavy and not is_hopper else 3)


def _tiles_before_wgmma(size: int, needs: Needs, stages: int) -> Tiles:
    """There both operands of a product pass through registers."""
    if size < 128:
        return Tiles(64, 32, 8, stages) if needs.heavy else Tiles(128, 64, 8, stages)
    if size == 128 and not (needs.heavy or needs.sink_query):
        return Tiles(64, 64, 8, 2)
    pairs = 32 if size > 128 else 64
    return Tiles(pairs // 2 if needs.many_registers else pairs, 32, 8, stages)


def find_target(device: torch.device) -> Target:
    try:
        import triton
    except ImportError:
        raise BackendUnavailable('the triton backend needs Triton. Install it, or use backend = "torch".') from None
    if triton.knobs.runtime.interpret:
        if isinstance(triton.language.sum, triton.JITFunction):
            raise BackendUnavailable(
                "TRITON_INTERPRET=1 was set after Triton was imported. Set it before Python starts."
            )
        if Version(triton.__version__) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
            raise BackendUnavailable(
                "the interpreter of Triton 3.6 fails with numpy 2.4. Upgrade Triton, or use numpy<2.4."
            )
        return Target(None)
    if device.type == "cuda" and torch.version.hip:
        raise BackendUnavailable('the triton backend is written for NVIDIA, and not for ROCm. Use backend = "torch".')
    if device.type != "cuda":
        raise BackendUnavailable(
            f"the triton backend needs an NVIDIA GPU, and the model is on {device}. "
            'Use backend = "torch", or set TRITON_INTERPRET=1 to run the kernels slowly on the CPU.'
        )
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise BackendUnavailable(
            f'Triton needs compute capability 8.0, and this card has {major}.{minor}. Use backend = "torch".'
        )
    # Triton builds its launchers as Python extensions.
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if not has_headers or not any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))):
        raise BackendUnavailable('Triton needs a C compiler and Python.h. Install both, or use backend = "torch".')
    card = torch.cuda.get_device_properties(device)
    return Target(10 * major + minor, card.multi_processor_count, card.name)
