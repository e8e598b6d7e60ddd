"""What each format of `[weights]` costs on SmolLM2, and how fast the kernels are that could multiply it on a CPU.

python -m benchmarks.weights TEXT [QUANTISED_CHECKPOINT]
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite
from attnrewrite.backends.torch.products import Matrix, native_products
from attnrewrite.backends.torch.projections import slab_linear
from attnrewrite.ir.packed import pack_weight
from attnrewrite.verification.quality import compare

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECTIONS = {
    "int8": {"format": "int8"},
    "int4": {"format": "int4"},
    "fp8": {"format": "fp8"},
    "fp8, `round_inputs`": {"format": "fp8", "round_inputs": True},
}


def quality(text: Path, checkpoints: list[str]) -> None:
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    ids = AutoTokenizer.from_pretrained(NAME)(text.read_text()[:20_000], return_tensors="pt").input_ids[:, :1024]
    expected, wide = model(ids).logits[0], 2 * model.num_parameters()
    entrants = [(title, model, section) for title, section in SECTIONS.items()]
    entrants += [
        (path, AutoModelForCausalLM.from_pretrained(path, dtype="float32"), SECTIONS["int4"]) for path in checkpoints
    ]
    for title, source, section in entrants:
        fast = attnrewrite.compile(source, {"weights": section})
        found, share = compare(expected, fast(ids).logits[0], ids[0]), fast.report.to_dict()["weight_bytes"] / wide / 2
        cache = fast.new_cache()
        stepped = torch.cat([fast(token, cache=cache).logits[0] for token in ids.split(1, 1)])
        decoded, chunking = (compare(logits, stepped, ids[0]).kl for logits in (expected, fast(ids).logits[0]))
        figures = f"{found.perplexity:.2f} | {found.kl:.4f} | {found.agreement:.2f} | {decoded:.4f} | {chunking:.1e}"
        print(f"| {title} | {share:.2f} | {figures} |", flush=True)


def milliseconds(call: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    return 1e3 * min(once() for _ in range(4))


def kernels(bits: int, rows: int) -> dict[str, Callable[[], object]]:
    """torch's own take one scale for each output in int8, and a layout of their own in int4. Only their time counts."""
    weight, x = torch.randn(8192, 2048), torch.randn(rows, 2048)
    packed = pack_weight(weight, bits, 32)
    matrix = Matrix(packed.codes, None, packed.scales, packed.zeros)
    found = {"ours": lambda: native_products(x, [matrix], bits), "unpacking": lambda: slab_linear(x, packed)}
    for dtype in (torch.float32, torch.bfloat16):
        if bits == 8:
            operands = x.to(dtype), packed.codes.view(torch.int8), torch.ones(8192, dtype=dtype)
        else:
            codes = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, weight.shape, dtype=torch.int32), 1)
            operands = x.to(dtype), codes, 32, torch.ones(64, 8192, 2, dtype=dtype)
        op = torch._weight_int8pack_mm if bits == 8 else torch._weight_int4pack_mm_for_cpu
        found[f"torch, {dtype}"] = lambda op=op, operands=operands: op(*operands)
    return found


with torch.no_grad():
    quality(Path(sys.argv[1]), sys.argv[2:])
    for bits, rows in ((8, 1), (8, 32), (4, 1), (4, 32)):
        print(
            f"int{bits}, {rows} rows:",
            *(f"{name} {milliseconds(call):.1f} ms;" for name, call in kernels(bits, rows).items()),
        )
