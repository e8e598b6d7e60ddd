"""Run by torchrun: each process takes one row under DDP, and must end with the gradient for both."""

import torch
from torch import distributed, nn

import attnrewrite
from attnrewrite.passes import ScoreMod
from tests.gradients import gradient_gap, gradients, next_token_loss
from tests.helpers import modded_logits, random_ids
from tests.tiny_models import tiny_model

distributed.init_process_group("gloo")
model, table, ids = tiny_model("llama", num_hidden_layers=1), nn.Parameter(torch.zeros(4, 6)), random_ids(2, 20)


def bias(score, b, h, q, k):
    return score + table[h, (q - k) % 6]


fast = attnrewrite.compile(model, {"window": {"size": 6}}, passes=[ScoreMod(bias)])
wrapped, optimizer = nn.parallel.DistributedDataParallel(fast).train(), torch.optim.SGD(fast.parameters(), 0.1)
for _ in range(2):
    logits = modded_logits(model, ids, lambda b, h, q, k: q - k < 6, bias)
    loss, *expected = gradients(next_token_loss(logits, ids), fast.parameters())
    wrapped(own := ids[distributed.get_rank(), None], labels=own).loss.backward()
    assert gradient_gap([loss, *(x.grad for x in fast.parameters())], [loss, *expected]) < 1e-4
    optimizer.step()
    optimizer.zero_grad()
print("agrees")
distributed.destroy_process_group()
