"""Undoes the shortcut of models that compute logits for their last token only, as nanoGPT does."""

import torch

from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.evaluate import Evaluator, random_like
from attnrewrite.ir.nodes import (
    TOKENS,
    ancestors,
    descendants,
    grows,
    is_tensor,
    operand,
    shape_of,
    size_at,
    token_axes,
    value_of,
)
from attnrewrite.ir.program import Program


def restore_all_logits(program: Program) -> None:
    if shape_of(program.logits)[:2] == (1, TOKENS):
        return
    if grows(tokens := shape_of(program.logits)[1]) and size_at(tokens, 0) > 0:
        raise UnsupportedModel(
            f"the model adds {size_at(tokens, 0)} virtual tokens to its input, as a tuned prompt does, and a cache has "
            "no place for them. Compile the base model, and give it the prompt's embeddings first as inputs_embeds."
        )
    head = ancestors([program.logits], stop=lambda node: is_tensor(node) and bool(token_axes(shape_of(node))))
    picks = [node for node in head if set(node.all_input_nodes) - head]
    if len(picks) == 1:
        pick, hidden = picks[0], operand(picks[0])
        probe = random_like(value_of(hidden), program.traced_length)
        if torch.equal(Evaluator(program, program.traced_length, {hidden: probe})(pick), probe[:, -1:]):
            after = descendants(pick.users) & head
            pick.replace_all_uses_with(hidden)
            for node in [node for node in program.graph.nodes if node in after]:
                editor = Editor(program, node)
                editor.replace(editor.emit(node.target, *node.args, **node.kwargs))
            program.prune()
    if shape_of(program.logits)[:2] != (1, TOKENS):
        raise UnsupportedModel("the model returns logits neither for every token nor for just the last")
