"""The host's time for sampling 64 rows of 128,256 logits that lie on a CUDA card, and for doing it all on the host.

On the stand-in, through tests/nullgpu/python, the card's kernels take no time.
"""

import os
import time

import numpy as np
import torch

from attnrewrite.engine.device_sampling import Row, SampledRows
from attnrewrite.engine.sampling import Sampler, noise_for

ROWS, VOCABULARY, TURNS = 64, 128256, 20
SAMPLERS = {"greedy": Sampler(), "temperature 1": Sampler(1.0), "top_p 0.9": Sampler(0.6, top_p=0.9)}
on_host, random = (torch.randn(ROWS, VOCABULARY) * 3).bfloat16(), np.random.default_rng(0)
on_card = on_host.cuda()
if "nullgpu" in os.environ.get("LD_PRELOAD", ""):
    from tests.nullgpu.driver import counter

    counter("move_big").value = 0  # The stand-in would make the card's own large copies on the host.


def together(sampler):
    rows = [Row(sampler, None if sampler.is_greedy else noise_for(VOCABULARY, random)) for _ in range(ROWS)]
    SampledRows(torch.cat(on_card.split(1)), rows).read()


def row_by_row(sampler):
    for row in on_host:
        sampler.choose(row.float().numpy(), random)


def milliseconds(run, sampler):
    began = time.perf_counter()
    run(sampler)
    return 1e3 * (time.perf_counter() - began)


for name, sampler in SAMPLERS.items():
    ours, before = (min(milliseconds(run, sampler) for _ in range(TURNS)) for run in (together, row_by_row))
    print(f"{name}: {ours:.2f} ms on the card, and {before:.1f} ms on the host")
