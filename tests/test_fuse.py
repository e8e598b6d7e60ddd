from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

import attnrewrite
from attnrewrite.backends.torch import linear
from tests.helpers import DEVICE, assert_close, in_chunks, own_logits, random_ids
from tests.tiny_models import tiny_model


@pytest.mark.gpu
def test_fused_equals_the_model_and_compiles_nothing_after_warm_up(monkeypatch):
    # As for a large model on a CPU, where our own kernel has won.
    monkeypatch.setattr(linear, "_SMALLEST_MODEL", 0)
    monkeypatch.setattr(linear, "_candidates", lambda *_: [linear.native_linear])
    monkeypatch.setattr(linear, "_fastest", {})
    model, ids = tiny_model("mixtral", num_hidden_layers=3).to(DEVICE), random_ids(2, 150)
    fast = attnrewrite.compile(model, {"fuse": True, "buckets": {"size": 16, "max_length": 160}})
    together = Barrier(4)

    def first_calls(thread):
        """Threads share the model while it is cold, some under autocast, some decoding while others prefill."""
        together.wait()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=thread < 2):
            return in_chunks(fast, ids[:1], [1, 1, 90] if thread % 2 else [90, 1, 1])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(first_calls, range(4)))
    for logits in results:
        assert_close(logits, own_logits(model, ids[:1]))
    fast.warmup(batch_size=1)
    fast.warmup(batch_size=2)
    generated = torch._inductor.metrics.generated_kernel_count
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (ids, ids[:1]):
            assert_close(in_chunks(fast, rows, [70, 1, 1, 1, 1, 9, 60, 1]), own_logits(model, rows))
        with torch.inference_mode():
            assert torch.equal(
                fast.generate(ids[:1, :9].to(DEVICE), max_new_tokens=9),
                model.generate(ids[:1, :9].to(DEVICE), max_new_tokens=9),
            )
    assert torch._inductor.metrics.generated_kernel_count == generated
