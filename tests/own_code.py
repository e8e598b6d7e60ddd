"""Small models that bring their own code, each spelling attention as a well-known family of that kind does.

The file imports nothing of ours, so that a test can also load it as remote code.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

WIDTH, HEADS, GROUPS, SIZE, TABLE = 64, 4, 2, 16, 96
LOWEST = torch.finfo(torch.float32).min


def turn(x):
    return torch.cat([-x[..., SIZE // 2 :], x[..., : SIZE // 2]], -1)


def angles(length, size=SIZE):
    return torch.outer(torch.arange(length).float(), 100.0 ** -(torch.arange(0, size, 2) / size))


def causal_bias(length):
    mask, index = torch.full((length, length), LOWEST), torch.arange(length)
    return mask.masked_fill_(index < (index + 1).view(length, 1), 0)[None, None]


def merged(heads):
    return heads.transpose(1, 2).flatten(2)


class PackedRope(nn.Module):
    """Baichuan2-7B: one fused projection, growing tables in plain attributes, SDPA with an additive mask."""

    def __init__(self):
        super().__init__()
        self.pack, self.tables = nn.Linear(WIDTH, 3 * WIDTH), None
        self.rows = 0

    def forward(self, x, positions):
        batch, length, _ = x.shape
        packed = self.pack(x).unflatten(-1, (3, WIDTH)).unsqueeze(0).transpose(0, -2).squeeze(-2)
        q, k, v = (packed[index].view(batch, length, HEADS, SIZE).transpose(1, 2) for index in range(3))
        if self.tables is None or length > self.rows:
            self.rows = TABLE if length <= TABLE else length
            both = angles(self.rows).repeat(1, 2)[None, None]
            self.tables = both.cos(), both.sin()
        cos, sin = (table[:, :, :length].squeeze(1).squeeze(0)[positions].unsqueeze(1) for table in self.tables)
        q, k = (t.float() * cos + turn(t.float()) * sin for t in (q, k))
        return merged(F.scaled_dot_product_attention(q, k, v, attn_mask=causal_bias(length)))


class BufferedAlibi(nn.Module):
    """Baichuan2-13B: ALiBi and causality in one buffer made on the first call, and a floor under the scores."""

    def __init__(self):
        super().__init__()
        self.pack, self.first_call = nn.Linear(WIDTH, 3 * WIDTH), True

    def forward(self, x, positions):
        length = x.shape[1]
        if self.first_call:
            slopes = 0.7 ** torch.arange(1, HEADS + 1)[:, None, None]
            future = torch.zeros(TABLE, TABLE).fill_(-math.inf).triu(1)
            self.register_buffer("future", future + slopes * torch.arange(TABLE), persistent=False)
            self.first_call = False
        q, k, v = (part.unflatten(-1, (HEADS, SIZE)).transpose(1, 2) for part in self.pack(x).chunk(3, -1))
        scores = q @ k.transpose(2, 3) / math.sqrt(SIZE) + self.future[:HEADS, :length, :length].unsqueeze(0)
        return merged(torch.max(scores, torch.tensor(LOWEST)).softmax(-1) @ v)


class GroupedPack(nn.Module):
    """InternLM and InternLM2: a projection laid out by KV group, tables gathered from buffers, a float32 softmax."""

    def __init__(self):
        super().__init__()
        self.pack = nn.Linear(WIDTH, (HEADS + 2 * GROUPS) * SIZE)
        self.register_buffer("cos", angles(TABLE).repeat(1, 2).cos())
        self.register_buffer("sin", angles(TABLE).repeat(1, 2).sin())

    def tables(self, length):
        return self.cos[:length], self.sin[:length]

    def forward(self, x, positions):
        batch, length, _ = x.shape
        packed = self.pack(x).view(batch, length, GROUPS, -1, SIZE)
        q, k, v = (
            t.transpose(1, 2) for t in (packed[..., :-2, :].flatten(2, 3), packed[..., -2, :], packed[..., -1, :])
        )
        cos, sin = (table[positions].unsqueeze(1) for table in self.tables(length))
        q, k = (t * cos + turn(t) * sin for t in (q, k))
        k, v = (
            t[:, :, None].expand(-1, -1, HEADS // GROUPS, -1, -1).reshape(batch, HEADS, length, SIZE) for t in (k, v)
        )
        scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(SIZE) + causal_bias(length)
        return merged(F.softmax(scores, -1, dtype=torch.float32).to(q.dtype) @ v)


class LateTables(GroupedPack):
    """DeepSeek-MoE: the buffers are registered again on the first call."""

    rows = None

    def tables(self, length):
        if self.rows is None or length > self.rows:
            self.rows, both = length, angles(length).repeat(1, 2)
            self.register_buffer("cos", both.cos())
            self.register_buffer("sin", both.sin())
        return super().tables(length)


class SequenceFirst(nn.Module):
    """ChatGLM2: [tokens, batch, heads, size], interleaved RoPE on half of each head, and a branch on the mask."""

    def __init__(self):
        super().__init__()
        self.pack = nn.Linear(WIDTH, (HEADS + 2 * GROUPS) * SIZE)

    @staticmethod
    def rotate(x, table):
        length, batch, heads, _ = x.shape
        pairs, rest = x[..., : SIZE // 2].reshape(length, batch, heads, -1, 2), x[..., SIZE // 2 :]
        cos, sin = table.view(length, -1, 1, pairs.shape[3], 2).unbind(-1)
        turned = [pairs[..., 0] * cos - pairs[..., 1] * sin, pairs[..., 1] * cos + pairs[..., 0] * sin]
        return torch.cat([torch.stack(turned, -1).flatten(3), rest], -1)

    def forward(self, x, positions):
        x, every = x.transpose(0, 1), angles(32768, SIZE // 2)
        table = torch.stack([every.cos(), every.sin()], -1)[positions].transpose(0, 1).contiguous()
        q, k, v = (t.unflatten(-1, (-1, SIZE)) for t in self.pack(x).split([WIDTH, GROUPS * SIZE, GROUPS * SIZE], -1))
        q, k = self.rotate(q, table), self.rotate(k, table)
        k, v = (t.unsqueeze(-2).expand(-1, -1, -1, HEADS // GROUPS, -1).contiguous().view(q.shape) for t in (k, v))
        if not (positions >= 0).all():
            raise NotImplementedError("padding")
        return merged(F.scaled_dot_product_attention(*(t.permute(1, 2, 0, 3) for t in (q, k, v)), is_causal=True))


class Einsums(nn.Module):
    """Grouped heads by broadcasting, no positions, and a sliding mask from tril and triu, in a nested subgraph."""

    def __init__(self):
        super().__init__()
        self.pack = nn.Linear(WIDTH, (HEADS + 2 * GROUPS) * SIZE)

    def forward(self, x, positions):
        length = x.shape[1]
        q, k, v = (t.unflatten(-1, (-1, SIZE)) for t in self.pack(x).split([WIDTH, GROUPS * SIZE, GROUPS * SIZE], -1))
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            scores = torch.einsum("bqgrd,bkgd->bgrqk", q.unflatten(2, (GROUPS, -1)) * 0.25, k)
            scores = torch.where(torch.ones(length, length, dtype=torch.bool).tril().triu(-29), scores, -math.inf)
            return torch.einsum("bgrqk,bkgd->bqgrd", scores.softmax(-1), v).flatten(2)


class ChosenBase(nn.Module):
    """Qwen v1: an NTK base from a logarithm, a table twice as long as needed, and tensors that are not saved."""

    def __init__(self):
        super().__init__()
        self.pack, self.rows, self.factor = nn.Linear(WIDTH, 3 * WIDTH), 0, 1
        self.exponents = -torch.arange(0, SIZE, 2) / SIZE
        gains = [math.log(max(position, TABLE // 2), TABLE // 2) for position in range(1, 4 * TABLE)]
        self.register_buffer("gains", torch.tensor(gains)[None, :, None, None], persistent=False)

    def forward(self, x, positions):
        length = x.shape[1]
        factor = max(2 ** math.ceil(math.log(length / TABLE, 2) + 1) - 1, 1)
        if length > self.rows or factor != self.factor:
            self.rows, self.factor = max(2 * length, 16), factor
            half = torch.outer(
                torch.arange(self.rows).float(), (100.0 * factor ** (SIZE / (SIZE - 2))) ** self.exponents
            )
            self.tables = [wave(torch.cat([half, half], -1)[None, :, None]) for wave in (torch.cos, torch.sin)]
        cos, sin = (table[:, :length][:, -length:] for table in self.tables)
        q, k, v = (t.unflatten(-1, (HEADS, SIZE)) for t in self.pack(x).split(WIDTH, 2))
        q, k = (t * cos + turn(t) * sin for t in (q, k))
        q = q * self.gains[:, :length].expand_as(q)
        return merged(F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True))


class HostRouted(nn.Module):
    """DeepSeek-MoE's experts: the counts go to NumPy, and Python skips the experts that have no token."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 4), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        rows = x.view(-1, WIDTH)
        shares, chosen = self.router(rows).softmax(-1).topk(2)
        order, out, first = chosen.view(-1).argsort(), torch.zeros_like(rows), 0
        for expert, stop in zip(self.experts, chosen.view(-1).bincount().cpu().numpy().cumsum(), strict=False):
            if stop > first:
                picks = order[first:stop]
                out.index_add_(0, picks // 2, expert(rows[picks // 2]).tanh() * shares.view(-1, 1)[picks])
            first = stop
        return out.view(x.shape)


class NormalizedHead(nn.Module):
    """Baichuan2's output head replaces its parameter on the first call."""

    def __init__(self, vocabulary):
        super().__init__()
        self.weight, self.first_call = nn.Parameter(torch.randn(vocabulary, WIDTH)), True

    def forward(self, x):
        if self.first_call:
            self.weight, self.first_call = nn.Parameter(F.normalize(self.weight)), False
        return F.linear(x, self.weight)


SPELLINGS = {
    kind.__name__: kind
    for kind in (PackedRope, BufferedAlibi, GroupedPack, LateTables, SequenceFirst, Einsums, ChosenBase)
}


class OwnConfig(PretrainedConfig):
    model_type = "own_code"

    def __init__(self, spelling="GroupedPack", layers=2, vocab_size=259, **others):
        self.spelling, self.layers, self.vocab_size = spelling, layers, vocab_size
        super().__init__(**others)


class OwnModel(PreTrainedModel):
    """No GenerationMixin, and no cache at all."""

    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        layers, routed = range(config.layers), config.spelling == "LateTables"
        self.embed, self.norm = nn.Embedding(config.vocab_size, WIDTH), nn.LayerNorm(WIDTH)
        self.attentions = nn.ModuleList(SPELLINGS[config.spelling]() for _ in layers)
        self.mlps = nn.ModuleList(HostRouted() if routed else nn.Linear(WIDTH, WIDTH) for _ in layers)
        packed = config.spelling in ("PackedRope", "BufferedAlibi")
        self.head = NormalizedHead(config.vocab_size) if packed else nn.Linear(WIDTH, config.vocab_size)
        self.post_init()

    def _init_weights(self, module):
        pass

    def forward(self, input_ids, attention_mask=None, use_cache=None):
        x, positions = self.embed(input_ids), torch.arange(input_ids.shape[1]).expand(len(input_ids), -1)
        for attention, mlp in zip(self.attentions, self.mlps, strict=True):
            x = x + attention(2 * self.norm(x), positions)
            x = x + mlp(self.norm(x))
        return CausalLMOutputWithPast(logits=self.head(self.norm(x)))
