"""Learn which heads need the whole text, as DuoAttention does (Xiao et al., arXiv 2410.10819), and make that a plan.

python examples/train_gates.py PLAN.toml [MODEL] [STEPS]
"""

import random
import sys
from pydoc_data.topics import topics

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite
from attnrewrite.passes import Editor, Pass, masked_copy, spec_of

SINKS, RECENT, LENGTH, FULL_SHARE = 4, 28, 256, 0.25
aten = torch.ops.aten


class Gates(Pass):
    """A KV head gives its full attention times its gate, and its streaming attention times the rest."""

    def __init__(self, layers, kv_heads):
        self.gates = nn.Parameter(torch.ones(layers, kv_heads))

    def apply(self, program):
        for full in program.attentions():
            editor, spec = Editor(program, full), spec_of(full)
            streaming = masked_copy(program, full, lambda b, h, q, k: (k < SINKS) | (q - k < RECENT))
            own = editor.emit(aten.select.int, editor.constant("gates", self.gates), 0, spec.layer)
            by_head = editor.reshape(editor.emit(aten.repeat_interleave.self_int, own, spec.group), [spec.heads, 1, 1])
            editor.replace(editor.emit(aten.lerp.Tensor, streaming, full, by_head))


path, *options = sys.argv[1:]
name, steps = options[0] if options else "HuggingFaceTB/SmolLM2-135M-Instruct", int(options[1]) if options[1:] else 40
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
text, chance = tokenizer(" ".join(topics.values())[:100_000], verbose=False).input_ids, random.Random(0)


def question():
    """A text with a pass key far from its end, and that key."""
    key, start, at = (
        chance.randrange(10**4, 10**5),
        chance.randrange(len(text) - LENGTH),
        chance.randrange(8, LENGTH // 2),
    )
    planted, asked, answer = (
        tokenizer(words, add_special_tokens=False).input_ids
        for words in (
            f"\nThe pass key is {key}. Remember it.\n",
            "\n\nWhat is the pass key? The pass key is ",
            str(key),
        )
    )
    return text[start : start + at] + planted + text[start + at : start + LENGTH] + asked, answer


gates = Gates(model.config.num_hidden_layers, model.config.num_key_value_heads)
fast = attnrewrite.compile(model.requires_grad_(False), {"fuse": False}, passes=[gates]).train()
optimizer = torch.optim.Adam([gates.gates], lr=0.04)
for step in range(steps):
    prompt, answer = question()
    ids = torch.tensor([prompt + answer])
    got, dense = (x.base_model(ids).last_hidden_state[0, -len(answer) - 1 :] for x in (fast, model))
    distance = (got - dense).square().sum(-1).mean()
    (distance + 0.05 * gates.gates.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    gates.gates.data.clamp_(0, 1)
    print(f"step {step}: distance {distance:.3f}, mean gate {gates.gates.mean():.2f}", file=sys.stderr)


def plan_for(scores):
    is_full = scores.flatten().argsort(descending=True).argsort().view_as(scores) < FULL_SHARE * scores.numel()
    sizes = [["full" if head else RECENT for head in layer] for layer in is_full]
    return attnrewrite.Plan.load({"window": {"size": sizes, "sinks": SINKS}})


plan_for(gates.gates).save(path)
questions = [question() for _ in range(8)]
at_random = plan_for(torch.rand(gates.gates.shape, generator=torch.Generator().manual_seed(0)))
for title, plan in (("the highest gates", path), ("heads at random", at_random)):
    with attnrewrite.Engine(attnrewrite.compile(model, plan), tokenizer) as engine:
        answers = engine.generate(attnrewrite.Request(x, max_tokens=len(key), temperature=0) for x, key in questions)
        found = sum(list(answer.tokens) == key for answer, (_, key) in zip(answers, questions, strict=True))
    print(f"With {title} kept whole, the served model finds {found} of {len(questions)} pass keys.")
