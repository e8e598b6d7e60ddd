"""Compares losses and gradients."""

import torch
from torch.nn.functional import cross_entropy


def next_token_loss(logits, ids):
    return cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten().to(logits.device))


def gradients(loss, weights):
    """The loss, and then its gradient for each weight that learns."""
    learning = [weight for weight in weights if weight.requires_grad]
    return [loss.detach(), *torch.autograd.grad(loss, learning, materialize_grads=True)]


def gradient_gap(got, expected):
    """The loss's error, or the largest of a gradient as a share of the largest entry that any has."""
    errors = [float((a.cpu() - b.cpu()).abs().max().nan_to_num(torch.inf)) for a, b in zip(got, expected, strict=True)]
    return max(errors[0], max(errors[1:]) / max(float(x.abs().max()) for x in expected[1:]))


def assert_same_gradients(fast, loss, expected, tolerance=1e-4):
    weights = list(fast.parameters())
    assert gradient_gap(gradients(loss, weights), gradients(expected, weights)) < tolerance
