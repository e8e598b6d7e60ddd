import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

import attnrewrite
from attnrewrite.backends.lowering import ReferenceBackend
from attnrewrite.backends.torch import TorchBackend, native
from attnrewrite.backends.torch.recording import Recording
from attnrewrite.model import parts_of
from tests.helpers import DEVICE, ROOT, assert_close, in_chunks, own_logits, random_ids
from tests.single_layer import feed, make_spec, random_qkv, single_layer
from tests.tiny_models import tiny_model


@pytest.mark.gpu
def test_fused_equals_the_model_and_compiles_nothing_after_warm_up():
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


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a card replays CUDA graphs")
def test_decoding_is_repeated_from_native_code_for_any_cache_and_follows_the_weights():
    model, ids = tiny_model("mixtral", num_hidden_layers=3), random_ids(2, 12)
    fast = attnrewrite.compile(model, {"fuse": True})
    replay, graph_runs = parts_of(fast).runner.execute, []
    replay.execute = lambda *given, execute=replay.execute: graph_runs.append(1) or execute(*given)
    for row in ids:
        assert_close(in_chunks(fast, row[None], [4] + [1] * 7), own_logits(model, row[None]))
    assert len(graph_runs) == 2  # Each prompt. The self-check has recorded a decode step.
    experts = model.model.layers[1].mlp.experts
    experts.down_proj.data = experts.down_proj.data * 2
    assert_close(in_chunks(fast, ids[:1], [4] + [1] * 7), own_logits(model, ids[:1]))


@pytest.mark.parametrize(
    "peek",
    [
        lambda step, q: step.starts[0],
        lambda step, q: step.extents.tolist()[0][0],
        lambda step, q: int(step.extents[0, 0]),
    ],
    ids=["the step's numbers", "tolist", "item"],
)
def test_a_lowering_that_reads_the_length_on_the_host_is_not_repeated(peek, monkeypatch):
    def call(self, q, k, v, step, usual=native.NativeAttention.__call__):
        return usual(self, q, k, v, step) + peek(step, q)

    monkeypatch.setattr("attnrewrite.backends.lowering.fused", lambda graph, *_: graph)
    monkeypatch.setattr(native.NativeAttention, "__call__", call)
    spec = make_spec()
    qkv = random_qkv(spec, 1, 6)
    got = feed(single_layer(spec, TorchBackend(), fuse=True), qkv, [1] * 6)
    assert_close(got - torch.arange(6)[:, None], feed(single_layer(spec, ReferenceBackend()), qkv, [6]))


SECOND_START = """
import sys, torch, attnrewrite
from transformers import AutoModelForCausalLM

model, ids = AutoModelForCausalLM.from_pretrained(sys.argv[1]), torch.tensor([[5, 6, 7]])
torch.set_num_threads(int(sys.argv[2]))
tokens = attnrewrite.compile(model, {"fuse": True}).generate(ids, max_new_tokens=5)
assert torch.equal(tokens, model.generate(ids, max_new_tokens=5))
print("torch._inductor.compile_fx" in sys.modules)
"""


@pytest.mark.parametrize(("dtype", "size", "largest"), [(torch.float32, 8, True), (torch.bfloat16, 256, False)])
def test_a_recorded_router_breaks_ties_as_torch_does(dtype, size, largest):
    scores, recording = torch.zeros(5, size, dtype=dtype), Recording([store := torch.zeros(1)])
    with recording.running():
        chosen = scores.topk(3, largest=largest)
    scores.copy_(torch.randint(3, scores.shape, generator=torch.Generator().manual_seed(0)))
    recording.repeat([store])
    assert all(map(torch.equal, chosen, scores.topk(3, largest=largest))) and isinstance(*recording._steps, range)


def test_a_second_process_compiles_nothing(tmp_path):
    tiny_model("mixtral", num_hidden_layers=3).save_pretrained(tmp_path)  # Its kernels have been built above.
    threads = str(torch.get_num_threads())
    commands = ([sys.executable, "-c", SECOND_START, tmp_path, threads] for _ in range(2))
    first, second = (subprocess.run(command, cwd=ROOT, capture_output=True, text=True) for command in commands)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, "False\n"), first.stderr + second.stderr
