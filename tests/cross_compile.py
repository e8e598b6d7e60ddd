"""Launches the kernels under a stub driver, which compiles them for a card that need not be here and runs nothing.

`python -m tests.cross_compile 80 90` checks every variant on those targets; `--sizes` adds every head size and dtype.
It needs a process of its own, since Triton's interpreter is all or nothing.
"""

import functools
import itertools
import operator
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnrewrite.backends.base import Step
from attnrewrite.backends.choosing.gather import GatherSpec, ListedKeys
from attnrewrite.backends.triton import TritonBackend
from attnrewrite.backends.triton.copier import TritonCopier
from attnrewrite.backends.triton.gather import TritonGather
from attnrewrite.backends.triton.products import TritonProduct
from attnrewrite.backends.triton.target import Target
from attnrewrite.expr.expressions import SCORE, H, K, Q, apply, cast, lookup
from attnrewrite.ir.codecs import Integers, ScaledFp8
from attnrewrite.ir.packed import pack_weight
from attnrewrite.passes.kv import IntegerCache
from attnrewrite.plan.precision import LayerFp8
from tests.every_op import PAIRS, each_op_once
from tests.single_layer import make_spec, random_qkv, single_layer, with_latent

SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}
PREFILL_INSTRUCTION = {80: "mma.sync", 89: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
STREAMING = {"sinks": 4, "span": 1020, "cache_positions": True}
STATIC = dict.fromkeys(("q_scales", "k_scales", "v_scales"), (0.1,) * 8)
DISTANCE = apply("minimum", apply("maximum", Q - K, 0), 127)
RELATIVE_BIAS = lookup(torch.linspace(-1, 1, 8 * 128), H * 128 + DISTANCE)


def every_op(index):
    return functools.reduce(operator.add, [cast(x, "float") for x in each_op_once(index % PAIRS)])


VARIANTS = {
    "dense": (make_spec(8, 2, 128), {"rope": "half"}),
    "streaming": (make_spec(8, 2, 128, **STREAMING), {"rope": "half"}),
    "streaming fp8": (make_spec(8, 2, 128, **STREAMING), {"rope": "half", "fp8": LayerFp8()}),
    "spans, softcap, 256": (
        make_spec(4, 2, 256, sinks=64, spans=(64, 900, 128, 128), softcap=50.0, native_window=4096),
        {},
    ),
    "alibi, sink logits, float16": (
        make_spec(8, 8, 80, slopes=(0.5,) * 8, native_block=512, **STREAMING),
        {"dtype": torch.float16, "sink_logits": torch.zeros(8), "fp8": LayerFp8()},
    ),
    "float32": (
        make_spec(9, 3, 64, slopes=(0.5,) * 9, rounded_slopes_gain=0.1),
        {"dtype": torch.float32, "rope": "interleaved"},
    ),
    "static fp8": (make_spec(8, 1, 192, 128), {"fp8": LayerFp8(**STATIC)}),
    "fp8 matmuls": (make_spec(8, 2, 128, **STREAMING), {"rope": "half", "fp8": LayerFp8(True, True, True, True)}),
    "static fp8 matmuls": (make_spec(8, 2, 64), {"fp8": LayerFp8(False, True, True, True, **STATIC)}),
    "latent": (with_latent(make_spec(16, 16, 192, 128), 512, 64), {}),
    "int4": (make_spec(8, 2, 128), {"kv": IntegerCache(4, 32)}),
    "dilated": (make_spec(8, 2, 64, mask=((Q - K) % 3).equals(0)), {}),
    "relative bias": (make_spec(8, 2, 64, score=SCORE + RELATIVE_BIAS), {}),
    "bias by distance": (make_spec(8, 2, 128, distances=1024), {"sink_logits": torch.zeros(8)}),
    # What feeds a comparison is spelt more precisely, so the mask and the score function each have every op.
    "every op": (make_spec(8, 2, 16, mask=every_op(Q) < K, score=SCORE + every_op(H)), {}),
}
ALLOWED_SPILLS = {
    # CUDA's sine always takes some stack, and Triton 3.6 runs out of registers. No model has such a kernel.
    "every op": 2048,
    # Without tensor cores, each thread holds a whole query.
    "latent 512 torch.float32": 2048,
    "latent 256 torch.float32": 320,
    # In prefill. The only tiles that were found not to spill give up wgmma.
    "256 torch.bfloat16 None": 168,
    "256 torch.bfloat16 fp8": 256,
    "int4 256": 424,
    # In prefill. Tiles that do not spill unpack each key four times as often, and take ten times the instructions.
    "int4 latent": 464,
}
"""The most bytes of stack for the kernels of each variant. Any other may have none."""
SIZES = (
    {
        f"{size} {dtype} {fp8 and 'fp8'}": (
            make_spec(8, 2, size, **STREAMING),
            {"dtype": dtype, "rope": "half", "fp8": fp8},
        )
        for size, dtype, fp8 in itertools.product(
            (8, 64, 128, 256), (torch.float32, torch.bfloat16), (None, LayerFp8())
        )
    }
    | {
        f"latent {size} {dtype}": (
            with_latent(make_spec(16, 16, *head, **STREAMING), size, shared),
            {"dtype": dtype, "rope": "half"},
        )
        for size, shared, head in ((512, 64, (192, 128)), (256, 32, (96, 64)))
        for dtype in (torch.float32, torch.bfloat16)
    }
    | {
        "heads of 512": (make_spec(8, 2, 512), {"rope": "half"}),
        "dense fp8": (make_spec(8, 2, 128), {"rope": "half", "fp8": LayerFp8()}),
        "int8 128": (make_spec(8, 2, 128), {"kv": IntegerCache(8, 0)}),
        "int4 64 streaming": (make_spec(8, 2, 64, **STREAMING), {"kv": IntegerCache(4, 32), "rope": "half"}),
        "int4 256": (make_spec(8, 2, 256), {"kv": IntegerCache(4, 32)}),
        "int4 latent": (with_latent(make_spec(16, 16, 192, 128), 512, 64), {"kv": IntegerCache(4, 32)}),
    }
)

PRODUCTS = {"experts": (0, 4), "int4 experts": (4, 4), "int8 weights": (8, 0), "fp8 weights": ("fp8", 0)}
"""The bits of each, and its number of experts."""


GATHERS = {
    "chosen": (make_spec(32, 8, 128), {}),
    "chosen int4, biased": (make_spec(8, 2, 64, score=SCORE + RELATIVE_BIAS), {"codec": Integers(4)}),
    "chosen latent": (make_spec(128, 1, 576, 512), {"is_latent": True}),
    "chosen fp8": (make_spec(8, 2, 128, mask=((Q - K) % 3).equals(0)), {"codec": ScaledFp8()}),
}


class StubDriver:
    def __init__(self, capability):
        self.capability = capability
        properties = {"max_shared_mem": SHARED_BYTES[capability]}
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: properties,
        )

    def get_current_device(self):
        return self.capability  # Triton keeps its compiled kernels by device.

    def get_current_stream(self, _):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source, metadata):
        return lambda *arguments: None


@functools.cache
def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", listing)}


def record_launches():
    launched, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda self, *args, **kwargs: launched.append(run(self, *args, **kwargs))
    return launched


def launch(spec, options, target, launched):
    """The kernels of a prefill and of a decode step. Other lengths and mixed steps must find them already compiled."""
    options = {"dtype": torch.bfloat16} | options
    runner, by_phase = single_layer(spec, TritonBackend(target), **options), {}
    cache, combines = runner.new_cache(1), {}
    for phase, length in (("prefill", 400), ("decode", 1), ("prefill", 197), ("prefill", 256), ("decode", 7)):
        launched.clear()
        runner(random_qkv(spec, 1, length, options["dtype"]), None, cache)
        # Whether the keys are split, and so combined, follows the length.
        own = [kernel for kernel in launched if kernel.name != "combine"]
        assert by_phase.setdefault(phase, own) == own, f"{phase} of {length} tokens compiled again"
        combines |= {kernel: phase for kernel in launched if kernel.name == "combine"}
    launched.clear()
    mask = torch.arange(300) < torch.tensor([[300], [0], [1]])
    runner(random_qkv(spec, 3, 300, options["dtype"]), mask, runner.new_cache(3))
    assert launched and set(launched) <= {*by_phase["prefill"], *by_phase["decode"], *combines}, (
        "a mixed step compiled again"
    )
    return {kernel: phase for phase, kernels in by_phase.items() for kernel in kernels} | combines


def launch_product(bits, experts, target, launched):
    weight, parts = torch.zeros(*[experts][: bool(experts)], 256, 512).bfloat16(), {}
    if bits:
        weight, scales, bits, zeros = (
            pack_weight(weight, 8, 512, 448.0) if bits == "fp8" else pack_weight(weight, bits, 32)
        )
        parts = {"Scales": scales} | ({} if zeros is None else {"Zeros": zeros})
    product = TritonProduct(target, bits)
    for phase, rows in (("decode", 2), ("decode", 64 * max(experts, 1)), ("prefill", 999)):
        step, choices = Step([0], [rows], rows, 1024, torch.device("cpu"), {}), torch.arange(rows) % 4
        product(step, torch.zeros(rows, 512).bfloat16(), weight, choices if experts else None, **parts)
        yield launched[-1], phase


def launch_gather(spec, options, target):
    reading = GatherSpec(spec, spec.for_all, torch.bfloat16, run=64, page=16, **options)
    k, v = (torch.zeros(1, spec.kv_heads, 64, size) for size in (spec.key_size, spec.value_size))
    k, v = (reading.codec.encode(x) if reading.codec else [x.bfloat16()] for x in (k, v))
    pages, step = torch.zeros(1, 1, 1, dtype=torch.long), Step([9], [1], 1, 64, k[0].device, {})
    q = torch.zeros(1, spec.heads, 1, spec.key_size).bfloat16()
    TritonGather(target, q.device, reading)(step, q, ListedKeys(k, v, pages[0], pages, pages))


def launch_copies(target, launched):
    """Of a hybrid's states, and of an indexer's keys."""
    step, copier, slots = Step([9], [1], 1, 64, torch.device("cpu"), {}), TritonCopier(target), torch.zeros(2).long()
    for takes, store in itertools.product((True, False), (torch.zeros(2, 2**19), torch.zeros(2, 128).bfloat16())):
        copier.copy(step, store, slots, store, 1, takes)
        yield launched[-1]


def main_loop(kernel):
    """The machine instructions of the first innermost loop that multiplies, which in attention has no mask."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    labels, instructions = {}, []
    for label, instruction in re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+([^;]+);", listing, re.MULTILINE):
        labels[label] = len(instructions)
        instructions += [instruction] if instruction else []
        back = re.search(r"BRA .*\((\.L_x_\d+)\)", instruction)
        if back and back[1] in labels and any("MMA" in line for line in instructions[labels[back[1]] :]):
            return instructions[labels[back[1]] :]
    return []


def faults(kernel, loop, phase, capability, has_wide_tiles, allowed):
    used = resources(kernel)
    yield from [f"spills {used['STACK']} bytes"] if used["STACK"] > allowed else []
    on_tensor_cores = kernel.name == "attention" and phase == "prefill" and has_wide_tiles
    if on_tensor_cores and PREFILL_INSTRUCTION[capability] not in kernel.asm["ptx"]:
        yield f"lacks {PREFILL_INSTRUCTION[capability]}"
    products, waits = (sum(name in line for line in loop) for name in ("GMMA", "WARPGROUP.DEPBAR"))
    if waits >= products > 4:
        yield f"waits for each of its {products} wgmma"
    # An offset scaled by the number of a store's slots can pass 2^31.
    if kernel.name in ("attention", "append") and "%slots: i64" not in kernel.asm["ttir"]:
        yield "does not count slots in 64 bits"


def report(title, kernel, phase, capability, has_wide_tiles):
    """Prints a line, and says whether the kernel has a fault."""
    loop = main_loop(kernel) if capability == 90 and kernel.name in ("attention", "product") else []
    allowed, used = ALLOWED_SPILLS.get(title, 0), resources(kernel)
    found = [f"FAULT {fault}" for fault in faults(kernel, loop, phase, capability, has_wide_tiles, allowed)]
    usage = f"{used['REG']} registers, {used['STACK']} bytes of stack, {kernel.metadata.shared} shared"
    usage += f", {len(loop)} instructions a tile" if loop else ""
    print(f"sm_{capability} {title}: {phase} {kernel.name}: {usage}", *found, flush=True)
    return bool(found)


def main():
    launched, failed = record_launches(), False
    words = [word for word in sys.argv[1:] if not word.isdigit() and word != "--sizes"]
    variants = VARIANTS | SIZES if words or "--sizes" in sys.argv else VARIANTS
    capabilities = [int(word) for word in sys.argv[1:] if word.isdigit()]
    if not capabilities or not set(words) <= {*variants, *PRODUCTS, *GATHERS, "copies"}:
        sys.exit(f"give targets among {list(SHARED_BYTES)}, and any variants among {[*variants, *PRODUCTS, *GATHERS]}")
    for capability in capabilities:
        triton.runtime.driver.set_active(StubDriver(capability))
        target = Target(capability, processors=108)
        for name, (spec, options) in variants.items():
            if ("matmuls" in name and not target.native_fp8) or (words and name not in words):
                continue
            has_wide_tiles = options.get("dtype") != torch.float32 and spec.key_size <= 256
            for kernel, phase in launch(spec, options, target, launched).items():
                failed |= report(name, kernel, phase, capability, has_wide_tiles)
        for name in (name for name in PRODUCTS if name in words or not words):
            for kernel, phase in launch_product(*PRODUCTS[name], target, launched):
                failed |= report(name, kernel, phase, capability, False)
        for name in (name for name in GATHERS if name in words or not words):
            launch_gather(*GATHERS[name], target)
            failed |= report(name, launched[-1], "decode", capability, False)
        for kernel in launch_copies(target, launched) if "copies" in words or not words else ():
            failed |= report("copies", kernel, "decode", capability, False)
    sys.exit(failed)


if __name__ == "__main__":
    main()
