"""The two ops of hybrids against float64 formulas, and the entries that users add to the catalogue."""

import inspect
import random
from importlib.util import find_spec
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import conv1d, logsigmoid, normalize, pad

import attnrewrite
from attnrewrite import InputError, UnsupportedModel
from attnrewrite.backends.mixers import fla
from attnrewrite.backends.mixers.mixing import Convolution
from attnrewrite.backends.mixers.scans import Scan
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.backends.torch.native import NativeConvolution, NativeScan
from attnrewrite.patterns import mixer, scan
from tests.helpers import DEVICE, ROOT, assert_close, in_chunks

HEADS, GROUPS, KEY = 4, 2, 16
SCANS = {
    "by head": {},
    "by channel": {"channels": KEY},
    "delta": {"has_beta": True},
    "delta by channel": {"has_beta": True, "channels": KEY},
    "rates": {"has_rates": True, "value_size": 1},
}


def in_random_steps(mixing, rows, weights, state_shape, seed, device="cpu"):
    """The result of each row of tensors [tokens, ...]. The rows share steps, and their states begin as NaN."""
    rng, lengths = random.Random(seed), [len(row[0]) for row in rows]
    indices, starts, results = rng.sample(range(len(rows) + 2), len(rows)), [0] * len(rows), [[] for _ in rows]
    state = torch.full((len(rows) + 2, *state_shape), torch.nan, device=device)
    while starts != lengths:
        counts = [min(rng.choice([0, 1, 1, 1, 5, 70]), end - start) for start, end in zip(starts, lengths, strict=True)]
        if any(counts):
            pieces = [
                [x if x is None else x[a : a + n] for x in row] for row, a, n in zip(rows, starts, counts, strict=True)
            ]
            packed = [None if own[0] is None else torch.cat(own)[None].to(device) for own in zip(*pieces, strict=True)]
            state_rows = StateRows(starts, counts, [0, *accumulate(counts[:-1])], indices, torch.device(device))
            for own, out in zip(
                results, mixing.run(state_rows, state, *packed, *weights)[0].split(counts), strict=True
            ):
                own.append(out)
            starts = [start + count for start, count in zip(starts, counts, strict=True)]
    return [torch.cat(own) for own in results]


def scan_row(length, channels=1, has_beta=False, value_size=8, **_):
    """Most decays are slow, and a few forget everything."""
    q, k = (normalize(torch.randn(length, GROUPS, KEY), dim=-1) for _ in "qk")
    log_decay = -0.1 * torch.rand(length, HEADS, channels) - 60 * (torch.rand(length, HEADS, 1) < 0.02)
    return q, k, torch.randn(length, HEADS, value_size), log_decay, torch.rand(length, HEADS) if has_beta else None


def scan_by_matrices(q, k, v, log_decay, beta, rates):
    """S' = (I - beta k kᵀ) diag(decay) S + beta k vᵀ, as the papers write it."""
    q, k = (x.double().repeat_interleave(HEADS // GROUPS, 1)[..., None] for x in (q, k))
    decays = (log_decay.double() * (1 if rates is None else rates)).exp().expand(-1, -1, KEY).diag_embed()
    added = k @ v.double()[:, :, None]
    if beta is not None:
        decays = (torch.eye(KEY) - beta[..., None, None] * k @ k.mT) @ decays
        added = beta[..., None, None] * added
    states = accumulate(
        zip(decays, added, strict=True), lambda s, x: x[0] @ s + x[1], initial=torch.zeros_like(added[0])
    )
    return (q.mT @ torch.stack(list(states)[1:]))[:, :, 0]


def check_scan(mixing, kind, lengths, tolerance=1e-4, device="cpu"):
    torch.manual_seed(0)
    rows = [scan_row(length, **SCANS[kind]) for length in lengths]
    rates = torch.rand(HEADS, KEY) if "has_rates" in SCANS[kind] else None
    results = in_random_steps(mixing, rows, [rates], (HEADS, KEY, rows[0][2].shape[2]), len(kind), device)
    for row, got in zip(rows, results, strict=True):
        assert_close(got, scan_by_matrices(*row, rates), tolerance)


@pytest.mark.parametrize("mixing", [Scan, NativeScan])
@pytest.mark.parametrize("kind", SCANS)
def test_a_scan_of_ragged_rows(mixing, kind):
    check_scan(mixing(), kind, [200, 3, 90, 1])


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("fla"), reason="`make fla-check` installs fla-core")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
@pytest.mark.parametrize("kind", list(SCANS)[:4])
def test_a_scan_through_fla(kind, dtype, tolerance, monkeypatch):
    def by_the_recurrent_kernel(form, rule):
        """The chunked kernels do not run in the interpreter. Their arguments must still have these names."""

        def kernel(*args, **kwargs):
            names = list(inspect.signature(own(form, rule)).parameters)
            assert form != "chunk" or (names[: len(args)] == list("qkvg") and kwargs.keys() <= set(names))
            return own("fused_recurrent", rule)(*args, **kwargs)

        return kernel

    own = fla._kernel
    if DEVICE.type == "cpu":
        monkeypatch.setattr(fla, "_kernel", by_the_recurrent_kernel)
        monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: [0.0] * 3)
    check_scan(fla.FlaScan(dtype), kind, [30, 3, 12], tolerance, DEVICE)


@pytest.mark.parametrize("mixing", [Convolution, NativeConvolution])
@pytest.mark.parametrize(("taps", "dilation"), [(2, 1), (4, 1), (3, 5)])
def test_a_convolution_of_ragged_rows(mixing, taps, dilation):
    torch.manual_seed(0)
    weight, rows, reach = torch.randn(37, taps), [[torch.randn(n, 37)] for n in (100, 2, 30)], (taps - 1) * dilation
    for [x], got in zip(rows, in_random_steps(mixing(), rows, [weight, dilation], (reach, 37), taps), strict=True):
        expected = conv1d(pad(x.T.double(), (reach, 0)), weight[:, None].double(), dilation=dilation, groups=37)
        assert_close(got, expected.T, 1e-5)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import own_mixer

    return own_mixer


def test_a_mixer_outside_the_catalogue_is_refused_until_it_has_an_entry(example):
    model, ids = example.Hybrid().eval(), torch.randint(example.VOCABULARY, (2, 90))
    with pytest.raises(UnsupportedModel, match=r"one by one in a Python loop.*adding-a-family\.md"):
        attnrewrite.compile(model)
    assert_close(in_chunks(attnrewrite.compile(model, rules=[example.gated_retention]), ids, [70, 1]), model(ids))


def test_an_entry_that_is_a_little_wrong_is_refused(example):
    @mixer(gates=(1, 4))
    def hasty(queries, keys, values, gates):
        return scan(queries, keys, values, 1.01 * logsigmoid(gates))

    with pytest.raises(UnsupportedModel, match=r"own_mixer\.retention .* entry hasty, but differs from it by"):
        attnrewrite.compile(example.Hybrid().eval(), rules=[hasty])


def test_an_entry_with_wrong_shapes_or_parameters_is_told_so(example):
    with pytest.raises(InputError, match="must name all of its parameters"):
        mixer()(lambda *tensors: None)
    with pytest.raises(InputError, match="has a range for gate, but no such parameter"):
        mixer(gate=(0, 1))(lambda gates: None)
    turned = mixer()(lambda queries, keys, values, gates: scan(queries, keys, values, gates.mT))
    with pytest.raises(UnsupportedModel, match="do not have the shapes"):
        attnrewrite.compile(example.Hybrid().eval(), rules=[turned])
