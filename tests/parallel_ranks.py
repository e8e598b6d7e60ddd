"""What each rank runs for test_parallel.py: python -m tests.parallel_ranks SCENARIO FOLDER."""

import json
import os
import sys
from itertools import chain
from pathlib import Path

import torch

import attnrewrite
from attnrewrite.cli.source import Source
from attnrewrite.engine.batcher import Batcher
from attnrewrite.ir import ops
from attnrewrite.model import parts_of
from attnrewrite.support import ranks
from tests.batching import Caller, random_load
from tests.helpers import assert_close, in_chunks, mean_kl, own_logits, random_ids
from tests.hpu.standin import running
from tests.tiny_models import tiny_model

TWO = {"parallel": {"tensor": 2}}
WINDOW = {"window": {"size": 9, "sinks": 2}}
SPANS = {"window": {"size": [[8, 16, 70, "full"], ["full", "full", 3, 9]], "sinks": 2}}


def pair(model, plan):
    return attnrewrite.compile(model, plan), attnrewrite.compile(model, plan | TWO)


def numbers(folder):
    ids = random_ids(2, 90)
    for family, plans in {"llama": [WINDOW, SPANS], "mixtral": [WINDOW, SPANS], "gpt2": [WINDOW, SPANS]}.items():
        for plan in plans:
            alone, shared = pair(tiny_model(family), plan)
            assert_close(in_chunks(shared, ids, [70, 1, 1]), alone(ids).logits, 2e-4)
            assert len(parts_of(shared).program.calls(ops.all_reduce)) == 4
    # One KV head and parallel blocks, fused ALiBi heads, sink logits and biased experts, a norm over all heads.
    for family, sums in {"falcon": 2, "bloom": 4, "gpt_oss": 4, "olmo2": 4}.items():
        shared = attnrewrite.compile(model := tiny_model(family), TWO)
        assert_close(in_chunks(shared, ids, [70, 1]), own_logits(model, ids), 2e-4)
        assert len(parts_of(shared).program.calls(ops.all_reduce)) == sums, family

    alone, shared = pair(tiny_model("mixtral"), {"weights": {"format": "int4", "group": 16}})
    assert_close(in_chunks(shared, ids, [70, 1]), alone(ids).logits, 2e-4)

    model = tiny_model("llama")
    attnrewrite.calibrate(model, ids, folder / "shared.json", plan=TWO)
    attnrewrite.calibrate(model, ids, own := folder / f"{os.environ['RANK']}.json")
    tables = (
        [[*chain(*layer.values())] for layer in json.loads(path.read_text())["layers"]]
        for path in (own, folder / "shared.json")
    )
    assert_close(*map(torch.tensor, tables))
    for plan in (
        SPANS | {"fp8": {"scales": folder / "shared.json"}},
        {"fp8": {}, "gqa": {"mode": "expand"}, "backend": "triton"},
    ):
        alone, shared = pair(model, plan)
        assert mean_kl(alone(ids).logits, in_chunks(shared, ids, [70, 1])) < 2e-3

    with running("GAUDI2"):
        shared = attnrewrite.compile(model, TWO | {"backend": "hpu"})
        assert_close(in_chunks(shared, ids, [70, 1, 1, 1, 1]), own_logits(model, ids), 2e-4)

    alone, shared = pair(model, {})
    assert shared(ids).past_key_values.nbytes == alone(ids).past_key_values.nbytes / 2
    torch.manual_seed(int(os.environ["RANK"]))
    streamed = torch.stack(list(shared.stream(ids, max_new_tokens=9, do_sample=True)))
    for sampled in (streamed, shared.generate(ids, max_new_tokens=9, do_sample=True)):
        assert torch.equal(sampled, ranks.from_first(sampled))

    batching(*pair(model, SPANS))


def batching(alone, shared):
    """The ranks have stores of different sizes, and the second is given twice the budget."""
    parts = parts_of(shared)
    specs = json.dumps([store.spec.dumps() for store in parts.layout.stores])
    assert (ranks.Channel().share(specs) == specs) == (parts.planned.rank == 0)
    batcher = Batcher(parts, 200_000 * (1 + parts.planned.rank), most_running=6)
    if parts.planned.rank:
        return batcher.follow()
    batcher.warm_up()
    random_load(caller := Caller(shared, batcher=batcher, drafts=0), seed=0, jobs=20, longest=400)
    batcher.after_call()
    assert batcher.stats().preemptions and batcher.stats().bytes_total <= 200_000
    assert any(job.cached for job in caller.scripts)
    batcher.close()
    return caller.check_logits(alone)


def layer_bytes(model):
    weights = model.named_parameters()
    return sum(x.untyped_storage().nbytes() for name, x in weights if ".layers." in name or ".h." in name)


def loaded(folder, plan, share):
    """As the command line loads it. A rank holds at most this share of the layers' wide weights, and no copies."""
    fast = Source(str(folder), device="cpu").compile(attnrewrite.Plan.load(plan | TWO))
    own = parts_of(fast).planned.model
    assert layer_bytes(own) <= share * layer_bytes(tiny_model(folder.name))
    return fast, {*map(id, fast.parameters())} <= {*map(id, own.parameters())}


def loading_then_death(folder):
    ids = random_ids(1, 30)
    # Every rank has all of the projections that lead to a latent.
    for family, share in {"mixtral": 0.55, "gpt2": 0.55, "minicpm3": 0.7}.items():
        fast, is_shared = loaded(folder / family, {}, share)
        assert_close(in_chunks(fast, ids, [20, 1, 1]), own_logits(tiny_model(family), ids), 2e-4)
        assert is_shared
    config, cache = fast.config, fast(ids).past_key_values
    latent = 4 * config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)
    assert cache.nbytes == latent * parts_of(fast).layout.buckets.round_up(30)

    # Experts; transposed weights and a tied head; and FP8, under which that head is read both wide and packed.
    int4 = {"format": "int4", "group": 16}
    for family, weights, share in (("mixtral", int4, 0.1), ("gpt2", int4, 0.13), ("gpt2", {"format": "fp8"}, 0.17)):
        fast, is_shared = loaded(folder / family, {"weights": weights}, share)
        # In Python the whole model is cut and then packed.
        expected = attnrewrite.compile(tiny_model(family), {"weights": weights} | TWO)
        assert_close(in_chunks(fast, ids, [20, 1]), expected(ids).logits, 2e-4)
        assert is_shared or weights is not int4

    batcher = Batcher(parts_of(fast), 2**20)
    if os.environ["RANK"] == "0":
        os._exit(0)
    for wait_for_the_dead in (batcher.follow, lambda: fast(random_ids(1, 5))):
        try:
            wait_for_the_dead()
        except attnrewrite.Error as error:
            print(error)


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]](Path(sys.argv[2]))
