"""A strict stand-in for Habana's PyTorch bridge in eager mode, which computes on the CPU.

It refuses what the bridge refuses, and also what the bridge lets through unchecked or Intel leaves untested.
"""

import os
import sys
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from tests.hpu.standin import experts as experts
from tests.hpu.standin import graphs, operators
from tests.hpu.standin.card import Card, cards


@contextmanager
def installed(chip="GAUDI2"):
    """As importing the bridge does, this reads PT_HPU_LAZY_MODE once. No `chip` means no card."""
    card = Card(chip)
    lazy = os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"

    def metric_global(name):
        assert name == "graph_compilation"
        return SimpleNamespace(stats=lambda: [("TotalNumber", card.compilations)])

    contents = {
        "": {},
        ".torch": {},
        ".torch.core": {},
        ".torch.hpu": {"is_available": lambda: bool(chip), "get_device_name": lambda: chip},
        ".torch.hpu.metrics": {"metric_global": metric_global},
        ".torch.hpex": {},
        ".torch.hpex.kernels": {"FusedSDPA": operators.FusedSDPA, "fp8_fused_sdpa": operators.fp8_fused_sdpa},
        ".torch.utils": {},
        ".torch.utils.internal": {"is_lazy": lambda: lazy},
    }
    modules = {}
    for suffix, names in contents.items():
        name = f"habana_frameworks{suffix}"
        module = modules[name] = ModuleType(name)
        module.__dict__.update(names, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
        if suffix:
            parent, _, child = name.rpartition(".")
            setattr(modules[parent], child, module)
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    cards.append(card)
    try:
        with operators.index_copy_for_fp8():
            yield card
    finally:
        cards.pop()
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)


@contextmanager
def running(chip, dynamo=False):
    """Under `dynamo`, each step goes through the real `torch.compile`, and a graph break is an error."""
    compile = partial(torch.compile, fullgraph=True) if dynamo else graphs.compile_without_dynamo
    with (
        mock.patch.dict(os.environ, PT_HPU_LAZY_MODE="0"),
        mock.patch.object(torch, "compile", compile),
        installed(chip) as card,
    ):
        yield card
