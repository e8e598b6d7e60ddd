"""`Select` and `Evict` as dense float64 attention, a query at a time, inside transformers' own models."""

from types import SimpleNamespace
from unittest import mock

import torch
from transformers import AttentionInterface

from tests.helpers import own_logits


def best(scores, count):
    """The places of the highest, of which the earlier wins a tie."""
    return sorted(sorted(range(len(scores)), key=lambda at: -scores[at])[:count])


def selecting(rank, keep, page=1, summary=None, first=0, last=0, layers=None):
    def sees(layer, q, k, v, weights):
        heads, length, _ = q.shape
        seen = torch.ones(heads, length, length, dtype=torch.bool).tril()
        if layers is not None and layer not in layers:
            return seen
        pages = k[:, : length // page * page].unflatten(1, (-1, page)).repeat_interleave(heads // len(k), 0)
        ranks = rank(q, summary(pages) if summary else pages.mean(2)).expand(heads, -1, -1).tolist()
        for head in range(heads):
            for token in range(length):
                passed = ranks[head][token][: token // page]
                for at in [*range(min(first // page, len(passed))), *range(-min(last // page, len(passed)), 0)]:
                    passed[at] = torch.inf
                for at in set(range(len(passed))) - set(best(passed, keep // page)):
                    seen[head, token, at * page : (at + 1) * page] = False
        return seen

    return sees


def evicting(score, keep, every=128, first=4, last=32, queries=0, layers=None, at=()):
    """Under `every="prompt"`, `at` has the lengths at which it evicts."""

    def sees(layer, q, k, v, weights):
        group, length = len(q) // len(k), q.shape[1]
        seen = torch.ones(len(q), length, length, dtype=torch.bool).tril()
        budgets = keep[layer] if isinstance(keep, list) else keep
        budgets = budgets if isinstance(budgets, list) else [budgets] * len(k)
        for budget in set(budgets) - {"full"} if layers is None or layer in layers else ():
            own = [head for head in range(len(k)) if budgets[head] == budget]
            heads = [head * group + member for head in own for member in range(group)]
            held, done = [{} for _ in own], 0
            for end in at if every == "prompt" else range(every, length, every):
                held = [tokens | dict.fromkeys(range(done, end), 0.0) for tokens in held]
                positions, done = torch.tensor([list(tokens) for tokens in held]), end
                latest = slice(max(end - queries, 0), end)
                by_head = positions.repeat_interleave(group, 0)[:, None]
                now = torch.zeros_like(seen[:, 0]).index_put(
                    (torch.tensor(heads)[:, None], by_head[:, 0]), torch.tensor(True)
                )
                given = SimpleNamespace(layer=layer, positions=positions, queries=q[heads, latest])
                given.keys, given.values = (x[own].take_along_dim(positions[..., None], 1) for x in (k, v))
                given.weights = weights(now[:, None] & seen)[heads, latest].take_along_dim(by_head, 2).float()
                given.scores = torch.tensor([list(tokens.values()) for tokens in held])
                for index, scores in enumerate(score(given).tolist()):
                    tokens = list(held[index])
                    ranks = [
                        torch.inf if t < first or t >= end - last else x for t, x in zip(tokens, scores, strict=True)
                    ]
                    held[index] = {tokens[place]: scores[place] for place in best(ranks, budget)}
                    seen[own[index] * group : (own[index] + 1) * group, end:, [*{*tokens} - {*held[index]}]] = False
        return seen

    return sees


def chosen_logits(model, ids, sees, mask_mod=None, score_mod=None):
    """Of one row [tokens]. The two functions are as FlexAttention's."""

    def attend(module, q, k, v, attention_mask, scaling, **_):
        q, k, v = (x[0].cpu() for x in (q, k, v))
        h, t, j = torch.arange(len(q))[:, None, None], torch.arange(q.shape[1])[:, None], torch.arange(q.shape[1])
        keys, values = (x.double().repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        scores = q.double() @ keys.mT * scaling
        scores = score_mod(scores, None, h, t, j) if score_mod else scores

        def weights(seen):
            seen = seen & mask_mod(None, h, t, j) if mask_mod else seen
            return scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()

        out = weights(sees(module.layer_idx, q, k, v, weights)) @ values
        return out.to(model.device, q.dtype).transpose(0, 1)[None], None

    AttentionInterface.register("choosing_oracle", attend)
    with mock.patch.object(model.config, "_attn_implementation_internal", "choosing_oracle"):
        return own_logits(model, torch.as_tensor(ids)[None])[0]
