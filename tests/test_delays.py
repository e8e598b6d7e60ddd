"""Shifts, windows and stacked convolutions along the tokens, against the modules themselves."""

import pytest
import torch
from torch import nn
from torch.nn.functional import pad

import attnrewrite
from tests.helpers import assert_close, in_chunks, random_ids
from tests.tiny_models import VOCAB


class Delaying(nn.Module):
    def __init__(self, mix):
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.embed, self.head = mix, nn.Embedding(VOCAB, 8), nn.Linear(8, VOCAB)
        self.first = nn.Parameter(torch.randn(1, 1, 8))
        self.depthwise, self.grouped = nn.Conv1d(8, 8, 2, groups=8), nn.Conv1d(8, 8, 3, groups=2)

    def forward(self, ids):
        return self.head(self.mix(self, self.embed(ids)))


RIGHT = {
    "shift": lambda own, x: x + torch.cat([own.first, x[:, :-1]], 1),
    "windows": lambda own, x: (pad(x.mT, (2, 0)).unfold(-1, 3, 1).transpose(1, 2).contiguous() * x[..., None, :3]).sum(
        -1
    ),
    "stack": lambda own, x: own.grouped(own.depthwise(pad(x.mT, (3, 0)))).mT,
}
OTHERS = {
    "shift": lambda own, x: x + torch.cat([x[:, 1:], own.first], 1),
    "windows": lambda own, x: pad(x.mT, (1, 1)).unfold(-1, 3, 1).sum(-1).mT,
    "stack": lambda own, x: own.grouped(own.depthwise(pad(x.mT, (2, 1)))).mT,
    "stack padded with ones": lambda own, x: own.grouped(own.depthwise(pad(x.mT, (3, 0), value=1.0))).mT,
}


@pytest.mark.parametrize("name", RIGHT)
def test_padded_chunks_equal_the_model(name):
    model, ids, mask = Delaying(RIGHT[name]).eval(), random_ids(2, 30), torch.ones(2, 30, dtype=torch.long)
    mask[1, :2] = 0
    got = in_chunks(attnrewrite.compile(model), ids, [1, 2, 1, 10], mask)
    assert_close(got[0], model(ids[:1])[0])
    assert_close(got[1, 2:], model(ids[1:, 2:])[0])


@pytest.mark.parametrize("name", OTHERS)
def test_other_forms_are_refused(name):
    with pytest.raises(attnrewrite.UnsupportedModel, match=r"mixes tokens|adds .* entries"):
        attnrewrite.compile(Delaying(OTHERS[name]).eval())
