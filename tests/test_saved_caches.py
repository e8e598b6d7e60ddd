"""A saved cache opens only where its contents mean the same."""

import json
from functools import cache as memoized

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import attnrewrite
from attnrewrite import InputError
from attnrewrite.cache import storage
from tests.data import released
from tests.data.caches import CACHES, GROWING, IDS, MASK, WINDOW, fixed_model, growing_model, path_of
from tests.helpers import assert_close, own_logits, random_ids
from tests.tiny_models import VOCAB


class Variant(nn.Module):
    """Always the same weights."""

    def __init__(self, spelled_out=False, scale=0.25, window=1000, base=100.0, reach=1000, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.qkv, self.head = nn.Embedding(VOCAB, 32), nn.Linear(32, 96), nn.Linear(32, VOCAB)
        self.register_buffer("table", torch.outer(torch.arange(200.0).clamp(max=reach), torch.arange(32) / 99).sin())
        self.register_buffer("rates", base ** -(torch.arange(8) / 8))
        self.spelled_out, self.scale, self.window, self.gain = spelled_out, scale, window, gain

    def forward(self, ids):
        x, places = self.embed(ids) + self.table[: ids.shape[1]], torch.arange(ids.shape[1])
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        angles, distance = places[:, None] * self.rates, places[:, None] - places
        cos, sin, seen = angles.cos(), angles.sin(), (distance >= 0) & (distance < self.window)
        if self.spelled_out:
            q, k = (t.chunk(2, -1) for t in (q * self.scale, k))
            q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (q, k))
            mixed = (q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ v
        else:
            q, k = (t * cos.repeat(1, 2) + torch.cat([-t[..., 8:], t[..., :8]], -1) * sin.repeat(1, 2) for t in (q, k))
            mixed = nn.functional.scaled_dot_product_attention(q, k, v * self.gain, seen, scale=self.scale)
        return self.head(x + mixed.transpose(1, 2).flatten(2))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    fast, path = attnrewrite.compile(Variant(window=100)), tmp_path_factory.mktemp("saved") / "cache"
    fast(random_ids(1, 90), cache=(cache := fast.new_cache()))
    cache.save(path)
    return fast, path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": 0.251}, "other queries"),
        ({"base": 101.0}, "other queries, as with another RoPE"),
        ({"reach": 88}, "position table"),
        ({"gain": 1.01}, "other values"),
        ({"window": 101}, "layer 0 has another window"),
    ],
)
def test_the_same_weights_under_another_attention_are_refused(saved, change, message):
    with pytest.raises(InputError, match=message):
        attnrewrite.compile(Variant(**{"window": 100} | change)).load_cache(saved[1])


def test_another_spelling_and_other_buckets_open_it(saved):
    model, ids = Variant(spelled_out=True, window=100), torch.cat([random_ids(1, 90), random_ids(1, 20, 1)], 1)
    fast = attnrewrite.compile(model, {"buckets": {"max_length": 120}})
    assert_close(fast(ids[:, 90:], cache=fast.load_cache(saved[1])).logits, model(ids)[:, 90:])


def test_one_changed_number_among_the_weights_is_noticed(saved):
    fast, path = saved
    cache, weight = fast.load_cache(path), fast.get_parameter("embed.weight")
    before = weight[5, 1].clone()
    weight.data[5, 1] += 1
    with pytest.raises(InputError, match="other weights"):
        fast.load_cache(path)
    weight[5, 1] = before
    assert fast.load_cache(path).lengths == (90,)
    with pytest.raises(InputError, match="weights have changed since this cache was begun"):
        cache.save(path)


def test_half_precision_allows_for_other_roundings_and_no_other_rope(tmp_path):
    fast = attnrewrite.compile(Variant(scale=0.3).bfloat16())
    fast(random_ids(1, 50), cache=(cache := fast.new_cache()))
    cache.save(tmp_path / "cache")
    assert attnrewrite.compile(Variant(True, scale=0.3).bfloat16()).load_cache(tmp_path / "cache").lengths == (50,)
    with pytest.raises(InputError, match="another RoPE"):
        attnrewrite.compile(Variant(scale=0.3, base=105.0).bfloat16()).load_cache(tmp_path / "cache")


@memoized
def reader(name):
    return attnrewrite.compile(fixed_model(), WINDOW if name == "ring" else {})


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("name", CACHES)
def test_files_of_every_version_open(name, version, tmp_path):
    fast, columns = reader(name), CACHES[name][1]
    fast.load_cache(path_of(name, version)).save(tmp_path / "again")
    hiding = MASK.clone()
    hiding[0, 4] = 0
    for path in (path_of(name, version), tmp_path / "again"):
        cache = fast.load_cache(path)
        with pytest.raises(InputError, match="hides column"):
            fast(IDS[:, columns:], hiding, cache=cache)
        if name == "ring":  # It had 30 slots, and now has 64.
            with pytest.raises(InputError, match="forgotten"):
                cache.crop(-20)
        for row, logits in enumerate(fast(IDS[:, columns:], MASK, cache=cache).logits):
            ids = IDS[row, MASK[row] == 1][None]
            expected = fast(ids).logits if name == "ring" else own_logits(fixed_model(), ids)
            assert_close(logits, expected[0, columns - IDS.shape[1] :])


def test_a_ring_that_went_round_before_a_crop_is_still_known_to_have(tmp_path):
    fast, cache = reader("ring"), reader("ring").new_cache()
    fast(IDS[:1, :60], cache=cache)
    cache.activate_past_recording()
    fast(IDS[:1, 60:], cache=cache)
    cache.crop(-8)
    cache.save(tmp_path / "cache")
    with pytest.raises(InputError, match="forgotten"):
        fast.load_cache(tmp_path / "cache").crop(-50)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"lengths": [10**12, 8]}, "a length is 1000000000000"),
        ({"lengths": [2**29, 2**29], "columns": 2**29, "masked": []}, "holds fewer tokens"),
        ({"lengths": [8] * 70_000}, "number of rows is 70000"),
        ({"lengths": [12] * 3, "masked": []}, "shapes"),
        ({"real_columns": 11}, "real columns is 11"),
        ({"masked": []}, "padding does not fit"),
        ({"lengths": 3}, "header cannot be read"),
    ],
)
def test_sizes_in_a_file_are_checked(counts, message, tmp_path):
    tensors = load_file(path_of("dense", 2))
    with safe_open(path_of("dense", 2), "pt") as file:
        header = file.metadata()
    header["counts"] = json.dumps(json.loads(header["counts"]) | counts)
    save_file(tensors, tmp_path / "cache", header | {"checksum": storage.FORMAT.checksum(header, tensors)})
    with pytest.raises(InputError, match=message):
        reader("dense").load_cache(tmp_path / "cache")


def test_a_version_1_file_opens_though_its_model_needs_no_fixed_length_now():
    model = growing_model()
    fast = attnrewrite.compile(model, GROWING)
    logits = fast(IDS[:1, 12:], cache=fast.load_cache(path_of("growing", 1))).logits
    assert_close(logits, own_logits(model, IDS[:1])[:, 12:])


def test_a_version_3_file_of_codes_opens_in_layers_that_now_have_more_bits():
    fast = attnrewrite.compile(released.biased_model(), released.BIASED_PLAN)
    assert [layer.cache_dtype for layer in fast.report.layers] == ["int8", "float32", "int4"]
    logits = fast(IDS[:, 69:], cache=fast.load_cache(released.FOLDER / "biased.safetensors")).logits
    then = torch.tensor(json.loads((released.FOLDER / "biased_logits.json").read_text()))
    assert_close(logits[:, 0, :16], then, 0.05)  # The codes of the first layer are rounded once more.


@pytest.mark.parametrize("place", [slice(None), (5, 7)])
def test_a_cache_from_before_a_write_through_data_is_not_saved(place, tmp_path):
    fast = attnrewrite.compile(model := Variant())
    fast(IDS[:1], cache=(cache := fast.new_cache()))
    model.qkv.weight.data[place] += 1
    with pytest.raises(InputError, match="weights have changed since this cache was begun"):
        cache.save(tmp_path / "cache")
    fast(IDS[:1], cache=(cache := fast.new_cache()))
    cache.save(tmp_path / "cache")


def test_a_checkpoints_buffers_count_among_its_weights(saved):
    model = Variant(window=100)
    model.table[20, 3] += 0.5  # At a position that the probe passes over.
    with pytest.raises(InputError, match="other buffers"):
        attnrewrite.compile(model).load_cache(saved[1])
