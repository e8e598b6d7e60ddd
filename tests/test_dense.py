"""What Gaudi and exports share, against float64 formulas: attention under any codec, and the mixers."""

import pytest
import torch
from torch.nn.functional import conv1d, normalize, pad

from attnrewrite.backends import load_backend
from attnrewrite.backends.dense import mixers
from attnrewrite.backends.dense.frame import Frame
from attnrewrite.backends.lowering import ReferenceBackend
from attnrewrite.expr.expressions import K, Q
from attnrewrite.passes import Codec, Encode
from attnrewrite.passes.kv import IntegerCache
from attnrewrite.plan.precision import LayerFp8
from examples.own_codec import Bell
from tests import test_codecs, test_kv
from tests.helpers import assert_close, through_fp8
from tests.hpu.gaudi import DEVICE, gaudi
from tests.portable import PortableBackend
from tests.single_layer import dense, feed, make_spec, single_layer
from tests.test_kv import CHUNKS, expected, inputs
from tests.test_mixers import HEADS, KEY, SCANS, check_scan, in_random_steps, scan_by_matrices, scan_row


@pytest.fixture(params=["portable", "hpu"])
def run(request):
    def on(backend, device):
        return lambda spec, qkv, **options: feed(single_layer(spec, backend, device=device, **options), qkv, CHUNKS)

    if request.param == "portable":
        yield on(PortableBackend(), "cpu")
        return
    with gaudi("GAUDI3"):
        yield on(load_backend("hpu", torch.device(DEVICE)), DEVICE)


@pytest.mark.parametrize("case", test_kv.CASES)
def test_integers_and_exact_tokens(run, case):
    spec, kv = test_kv.CASES[case]
    assert_close(run(spec, inputs(spec, 2), kv=kv), expected(spec, kv, inputs(spec, 2)), 2e-5)


def test_exact_tokens_under_a_mask_with_gaps_and_sink_logits(run):
    spec, kv, logits = make_spec(mask=((Q - K) % 3).equals(1)), IntegerCache(4, 10), torch.tensor([0.0, 1.0, -2.0, 3.0])
    wanted = expected(spec, kv, inputs(spec), sink_logits=logits, mask_mod=lambda b, h, q, k: (q - k) % 3 == 1)
    assert_close(run(spec, inputs(spec), kv=kv, sink_logits=logits), wanted, 2e-5)


def test_exact_sinks_at_cache_positions(run):
    spec, options = make_spec(sinks=2, span=50, cache_positions=True), {"kv": IntegerCache(8, 12), "rope": "half"}
    wanted = feed(single_layer(spec, ReferenceBackend(), **options), inputs(spec), CHUNKS)
    assert_close(run(spec, inputs(spec), **options), wanted, 2e-5)


@pytest.mark.parametrize("case", test_codecs.CASES)
def test_a_users_codec(run, case):
    spec, recent = test_codecs.CASES[case]
    qkv, kv = inputs(spec, 2) + 1 / 64, Encode(Bell(), recent, rotate=True)  # No channel then lies between two levels.
    qkv[..., ::16] += 1 / 128
    assert_close(run(spec, qkv, kv=kv), expected(spec, kv, qkv, rounding=test_codecs.on_the_bell), 2e-5)


class Dividing(Codec):
    """It loses nothing, and makes NaN of an empty slot."""

    def encode(self, x):
        return 2 * x, torch.full_like(x[..., :1], 2)

    def decode(self, doubled, factor):
        return doubled / factor


def test_what_a_codec_makes_of_an_empty_slot_does_not_matter(run):
    spec = make_spec(sinks=2, span=50)
    assert_close(run(spec, inputs(spec, 2), kv=Encode(Dividing())), dense(spec, inputs(spec, 2)), 2e-5)


def test_a_latent_in_fp8(run):
    spec = test_codecs.CASES["latent"][0]
    q, *stored = inputs(spec).split([4 * 24, 40, 8], -1)
    wanted = dense(spec, torch.cat([q, *map(through_fp8, stored)], -1))
    assert_close(run(spec, inputs(spec), fp8=LayerFp8()), wanted, 2e-5)


class OnPaddedRows:
    """Runs a ragged step through a dense mixer, with NaN for padding."""

    def __init__(self, mixer, has_fixed_shapes=True):
        self.mixer, self.has_fixed_shapes = mixer, has_fixed_shapes

    def run(self, rows, state, *operands):
        frame = Frame(torch.tensor(rows.starts), torch.tensor(rows.counts), max(rows.counts))
        frame.has_fixed_shapes, real = self.has_fixed_shapes, frame.real.flatten()

        def padded(x):
            if not torch.is_tensor(x) or x.dim() < 3:
                return x
            return x.new_full((len(real), *x.shape[2:]), torch.nan).index_put((real,), x[0])[None]

        given = [state[rows.indices], *map(padded, operands)]
        before = [x.clone() if torch.is_tensor(x) else x for x in given]
        out, state[rows.indices] = self.mixer(frame, *given)
        torch.testing.assert_close(given, before, rtol=0, atol=0, equal_nan=True)
        return out[:, real]


@pytest.mark.parametrize("has_fixed_shapes", [True, False], ids=["in chunks", "token by token"])
@pytest.mark.parametrize("kind", SCANS)
def test_a_scan(kind, has_fixed_shapes):
    check_scan(OnPaddedRows(mixers.scan, has_fixed_shapes), kind, [200, 3, 90, 1])


def test_the_delta_rule_on_a_key_that_repeats():
    torch.manual_seed(0)
    q, k, v, log_decay, beta = scan_row(64, has_beta=True)
    row = q, normalize(k[:1] + k / 100, dim=-1), v, log_decay * 0, beta * 0 + 1
    frame, state = Frame(torch.tensor([0]), torch.tensor([64]), 64), torch.zeros(1, HEADS, KEY, 8)
    assert_close(mixers.scan(frame, state, *(x[None] for x in row), None)[0][0], scan_by_matrices(*row, None))


@pytest.mark.parametrize(("taps", "dilation"), [(2, 1), (4, 1), (3, 5)])
def test_a_convolution(taps, dilation):
    torch.manual_seed(0)
    weight, rows, reach = torch.randn(37, taps), [[torch.randn(n, 37)] for n in (100, 2, 30)], (taps - 1) * dilation
    results = in_random_steps(OnPaddedRows(mixers.causal_conv), rows, [weight, dilation], (reach, 37), taps)
    for [x], got in zip(rows, results, strict=True):
        wanted = conv1d(pad(x.T.double(), (reach, 0)), weight[:, None].double(), dilation=dilation, groups=37)
        assert_close(got, wanted.T, 1e-5)
