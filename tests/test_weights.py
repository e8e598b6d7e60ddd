"""`[weights]`, and models whose weights come packed."""

import copy
import json
import random

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import attnrewrite
from attnrewrite import InputError, PlanError
from attnrewrite.backends.torch.products import Matrix, can_read, native_products
from attnrewrite.cli.source import Source
from attnrewrite.ir import ops
from attnrewrite.ir.packed import pack_weight
from attnrewrite.model import parts_of
from tests.helpers import DEVICE, assert_close, in_chunks, mean_kl, own_logits, random_ids, run_cli, shared_model
from tests.tiny_models import tiny_model


def values_of(codes, scales, zeros, bits):
    """From the format's description, in float64."""
    if codes.is_floating_point():
        return codes.double() * scales.double()
    codes = codes.long() if bits == 8 else torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()
    group = codes.shape[-1] // scales.shape[-1]
    zeros = 2 ** (bits - 1) if zeros is None else zeros.long().repeat_interleave(group, -1)
    return (codes - zeros) * scales.double().repeat_interleave(group, -1)


def rounded_model(model, fast):
    """The unmodified model, with the values that `fast` holds in place of its weights."""
    program, rounded = parts_of(fast).program, copy.deepcopy(model)
    for name, (bits, is_transposed) in program.packed.items():
        parts = (
            program.attributes.get(f"{name}_{part}" + "_t" * is_transposed) for part in ("codes", "scales", "zeros")
        )
        values, weight = values_of(*parts, bits), rounded.get_parameter(name)
        values = (values.mT if is_transposed else values).to(weight)
        if fast.plan.weights.format == "fp8":  # A tied embedding stays wide.
            owner, _, attribute = name.rpartition(".")
            setattr(rounded.get_submodule(owner), attribute, nn.Parameter(values.contiguous()))
        else:
            weight.copy_(values)
    return rounded


@pytest.mark.parametrize(("bits", "largest", "most_error"), [(8, None, 0.006), (4, None, 0.082), (8, 240.0, 0.028)])
def test_rounding_is_as_close_as_its_bits_allow_at_any_magnitude(bits, largest, most_error):
    weight = torch.randn(3, 40, 96, generator=torch.Generator().manual_seed(0)) * torch.logspace(-12, 12, 40)[:, None]
    weight[0, 0] = 0
    packed = pack_weight(weight, bits, 96 if largest else 32, largest)
    values = values_of(packed.codes, packed.scales, packed.zeros, bits)
    assert torch.allclose(values.float(), packed.unpacked(torch.float32), rtol=1e-6, atol=0) and not values[0, 0].any()
    errors = (values - weight).norm(dim=-1) / weight.double().norm(dim=-1).clamp(min=1e-30)
    assert errors.mean() < most_error and errors.max() < 1.6 * most_error


@pytest.mark.parametrize("shape", [(2100, 512), (3, 600, 512)])
def test_a_weight_of_several_slabs_is_unpacked_whole(shape):
    codes, scales, bits, zeros = pack_weight(torch.randn(shape, generator=torch.Generator().manual_seed(0)), 4, 32)
    found = ops.unpack_weight(codes, scales, bits, torch.float32, zeros)
    assert torch.equal(found.double(), values_of(codes, scales, zeros, bits))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    ("family", "format"),
    [("llama", "int8"), ("mixtral", "int4"), ("gpt2", "int4"), ("gpt_oss", "fp8"), ("falcon", "fp8")],
)
@pytest.mark.first_cases(6)
def test_the_result_is_that_of_the_model_with_rounded_weights(family, format, backend):
    model, ids = shared_model(family).to(DEVICE), random_ids(2, 21)
    before = copy.deepcopy(model.state_dict())
    fast = attnrewrite.compile(model, {"backend": backend, "weights": {"format": format}})
    assert_close(in_chunks(fast, ids, [20]), own_logits(rounded_model(model, fast), ids))
    assert mean_kl(own_logits(model, ids), fast(ids).logits) > 1e-5
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    assert not parts_of(fast).program.calls(ops.routed_linear)


def test_the_head_has_8_bits_and_routers_and_skipped_modules_stay_wide():
    fast = attnrewrite.compile(
        shared_model("mixtral"), {"weights": {"format": "int4", "skip": ["layers.*.q_proj", "layers.1"]}}
    )
    bits = {name.removeprefix("model.layers."): way[0] for name, way in parts_of(fast).program.packed.items()}
    own = ["self_attn.k_proj.weight", "self_attn.v_proj.weight", "self_attn.o_proj.weight"]
    own += ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    assert bits == {"lm_head.weight": 8} | {f"0.{name}": 4 for name in own}


def bytes_with_scales(rows, inputs, generator):
    """Inputs that the integer products hold almost exactly: bytes, of which every eight share a power of two."""
    whole = torch.randint(-127, 128, (rows, inputs // 8, 8), generator=generator)
    whole[..., ::4] = torch.where(whole[..., ::4] < 0, -127, 127)
    return (whole / 2 ** torch.randint(6, 9, (rows, inputs // 8, 1), generator=generator)).flatten(1)


@pytest.mark.parametrize(
    ("bits", "group", "dtype"), [(8, 32, torch.float32), (4, 64, torch.bfloat16), (8, 0, torch.float16)]
)
def test_the_cpu_kernel_is_right_for_any_sizes_and_experts(bits, group, dtype, monkeypatch):
    choose, generator = random.Random(0).choice, torch.Generator().manual_seed(0)
    for rows in [*range(1, 20), 65, 300]:
        inputs, threads, count = choose([128, 320, 2112]), choose([1, 2, 3]), choose([0, 5])
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        x = bytes_with_scales(rows, inputs, generator).to(dtype)
        experts = torch.randint(-1, count, (rows,), generator=generator) if count else None
        matrices, expected = [], []
        for outputs in [choose([1, 3, 17, 50, 113]) for _ in range(1 if count else choose([1, 2, 3]))]:
            weight = torch.randn(*[count][: bool(count)], outputs, inputs, generator=generator)
            packed = pack_weight(weight, bits, group or inputs, None if group else 448.0)
            bias = None if count else choose([None, torch.randn(outputs, generator=generator).to(dtype)])
            matrices.append(Matrix(packed.codes, bias, packed.scales, packed.zeros))
            values = values_of(packed.codes, packed.scales, packed.zeros, bits)
            chosen = values[experts] * (experts >= 0)[:, None, None] if count else values
            expected.append((chosen @ x.double()[..., None])[..., 0] + (0 if bias is None else bias))
        assert all(can_read(x, matrix, bits) for matrix in matrices)
        for got, wanted in zip(native_products(x, matrices, bits, experts), expected, strict=True):
            # Each input is off by up to one step of 16 bits, and the errors add up at random.
            allowed = 4 * 2**-14 * inputs**0.5 if group else 2e-6 * inputs
            assert ((got - wanted).abs() <= allowed + torch.finfo(dtype).eps * wanted.abs()).all()


@pytest.mark.parametrize(("bits", "group", "dtype"), [(8, 32, torch.float32), (4, 64, torch.bfloat16)])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_an_outlier_among_the_inputs_spoils_no_others_and_a_nan_shows(bits, group, dtype, rows):
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(rows, 512, generator=generator).to(dtype), torch.randn(96, 512, generator=generator)
    x[:, 7], weight[:, :group] = 3000, 0
    codes, scales, _, zeros = pack_weight(weight, bits, group)
    wanted = x.double() @ values_of(codes, scales, zeros, bits).T
    (got,) = native_products(x, [Matrix(codes, None, scales, zeros)], bits)
    assert (got - wanted).norm() / wanted.norm() < (5e-5 if bits == 8 else 6e-3)
    x[-1, 300] = torch.nan
    (got,) = native_products(x, [Matrix(codes, None, scales, zeros)], bits)
    assert got[-1].isnan().all() and got[:-1].isfinite().all()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"format": "int3"}, "choose one of int8, int4, fp8"),
        ({"group": 64}, "weights.format is missing"),
        (
            {"format": "int4", "group": 64},
            r"does not divide the 96 inputs of model.layers.0.mlp.down_proj. Set it to 32",
        ),
        ({"format": "int4", "group": 3}, "even number"),
        ({"format": "fp8", "group": 64}, "one scale for each output"),
        ({"format": "int8", "round_inputs": True}, "goes with"),
        ({"format": "int8", "skip": ["lm_haed"]}, "Did you mean lm_head"),
        ({"format": "int8", "skip": [1]}, "list of module paths"),
        ({"format": "int8", "skip": ["*"]}, "finds no linear layer"),
    ],
)
def test_a_wrong_section_is_refused_with_the_way_out(section, message):
    with pytest.raises(PlanError, match=message):
        attnrewrite.compile(shared_model("llama"), {"weights": section})


@pytest.mark.parametrize("change", [lambda w: w[3, 5].add_(1), lambda w: w.data.mul_(2)])
def test_a_change_to_a_weight_that_was_packed_is_refused(change):
    model, ids = tiny_model("llama"), random_ids(1, 5)
    fast = attnrewrite.compile(model, {"weights": {"format": "int8"}})
    change(model.model.layers[1].mlp.up_proj.weight)
    with pytest.raises(InputError, match=r"up_proj\.weight has other values than its packed copy"):
        fast(ids)


def test_embeddings_and_saved_caches_use_the_same_packed_weights(tmp_path):
    model, ids = shared_model("llama"), random_ids(1, 9)
    fast = attnrewrite.compile(model, {"weights": {"format": "int4"}})
    cache = fast(inputs_embeds=model.model.embed_tokens(ids[:, :8])).past_key_values
    cache.save(tmp_path / "cache")
    assert_close(fast(ids[:, 8:], cache=fast.load_cache(tmp_path / "cache")).logits, fast(ids).logits[:, 8:])
    with pytest.raises(InputError, match="plan"):
        attnrewrite.compile(model).load_cache(tmp_path / "cache")


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_the_command_line_packs_as_it_loads_and_gets_the_same(family, tmp_path):
    model, ids, plan = shared_model(family), random_ids(1, 9), {"weights": {"format": "int4"}}
    model.save_pretrained(tmp_path)
    fast, expected = (
        Source(str(tmp_path), device="cpu").compile(attnrewrite.Plan.load(plan)),
        attnrewrite.compile(model, plan),
    )
    assert_close(fast(ids).logits, expected(ids).logits, 1e-5)
    held = sum(weight.nbytes for weight in parts_of(fast).planned.model.parameters())
    assert held == expected.report.to_dict(64)["weight_bytes"]


def test_inspect_counts_the_weights_bytes_from_a_config(model_folder):
    found = json.loads(run_cli("inspect", model_folder, "--set", "weights.format=int8", "--json").out)
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    linear = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    assert found["original_weight_bytes"] == 4 * model.num_parameters()
    assert found["weight_bytes"] == found["original_weight_bytes"] - 4 * linear + linear + 2 * linear // 32


def test_verify_gives_the_cost_of_each_lossy_step():
    model, ids, window = shared_model("llama"), random_ids(1, 40)[0], {"window": {"size": 16, "sinks": 2}}
    result = attnrewrite.verify(model, window | {"weights": {"format": "int4"}}, text=ids)
    alone = mean_kl(own_logits(model, ids[None]), attnrewrite.compile(model, window)(ids[None]).logits)
    assert result.ok and [step.name for step in result.cost.steps] == ["window", "weights"]
    assert [step.added_kl for step in result.cost.steps] == pytest.approx([alone, result.cost.kl - alone], rel=1e-3)
    assert "\n    weights  " in str(result)


class InBuffers(nn.Module):
    """As GPTQ's, AWQ's and BitNet's layers are."""

    def __init__(self, linear):
        super().__init__()
        self.scales = nn.Buffer(linear.weight.detach().abs().amax(1, keepdim=True) / 127)
        self.qweight = nn.Buffer((linear.weight.detach() / self.scales).round().to(torch.int8))

    def forward(self, x):
        return x @ (self.qweight * self.scales).T


def test_weights_packed_in_buffers_stay_packed():
    model, ids = tiny_model("llama"), random_ids(1, 9)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = InBuffers(mlp.up_proj)
    fast = attnrewrite.compile(model.eval())
    assert_close(in_chunks(fast, ids, [8]), own_logits(model, ids))
    constants = [x for x in parts_of(fast).program.attributes.values() if type(x) is torch.Tensor]
    assert all(x.numel() < mlp.up_proj.qweight.numel() for x in constants)


def compressed_checkpoint(folder, weights, **scheme):
    from compressed_tensors import ModelCompressor, QuantizationConfig, quantization

    model, generator = tiny_model("llama", attention_bias=True), torch.Generator().manual_seed(0)
    groups = {"all": {"targets": ["Linear"], "weights": weights, **scheme}}
    quantization.apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, tensor in model.named_parameters():
        if name.endswith("weight_scale"):
            tensor.copy_((1 + torch.rand(tensor.shape, generator=generator)) * 0.5 / 2 ** weights["num_bits"])
        elif name.endswith("weight_zero_point"):
            tensor.copy_(torch.randint(-2, 3, tensor.shape, generator=generator) * (not weights.get("symmetric", True)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("weights", "is_ours"),
    [
        ({"num_bits": 4, "group_size": 32, "symmetric": False}, True),
        ({"num_bits": 8, "strategy": "channel"}, True),
        ({"num_bits": 8, "type": "float", "strategy": "channel"}, False),
    ],
)
def test_compressed_tensors_stay_packed_even_once_the_original_has_run(weights, is_ours, tmp_path):
    pytest.importorskip("compressed_tensors")
    model, ids = compressed_checkpoint(tmp_path, weights), random_ids(1, 9)
    layout = {name: x.dtype for name, x in model.state_dict().items()}
    fast = attnrewrite.compile(model)
    got = in_chunks(fast, ids, [8])
    assert {name: x.dtype for name, x in model.state_dict().items()} == layout
    assert_close(got, own_logits(model, ids))
    assert torch.equal(in_chunks(fast, ids, [8]), got)
    assert len(parts_of(fast).program.calls(ops.packed_linear)) == 14 * is_ours
    assert fast.report.to_dict(64)["weight_bytes"] < 0.6 * sum(x.nbytes for x in model.parameters())


@pytest.mark.parametrize(("family", "format"), [("gpt2", "int4"), ("mixtral", "int8")])
def test_an_onnx_export_holds_the_codes_and_a_tied_head_once(family, format, tmp_path):
    onnx = pytest.importorskip("onnx")
    model = shared_model(family, num_hidden_layers=1)
    attnrewrite.export(model, {"weights": {"format": format}}, tmp_path, max_length=64)
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert sum(node.op_type == "MatMulNBits" for node in graph.node) == {"gpt2": 5, "mixtral": 13}[family]
    by_vocabulary = [x.data_type for x in graph.initializer if x.dims[:1] == [211] and x.dims[-1] > 2]
    assert sorted(by_vocabulary) == [onnx.TensorProto.FLOAT] * (family == "mixtral") + [onnx.TensorProto.UINT8]


@pytest.mark.parametrize(
    ("section", "message"), [({"format": "fp8"}, "pt2"), ({"format": "int8", "group": 8}, "multiple of 16")]
)
def test_what_onnx_cannot_hold_is_refused(section, message, tmp_path):
    with pytest.raises(PlanError, match=message):
        attnrewrite.export(shared_model("llama", num_hidden_layers=1), {"weights": section}, tmp_path)
