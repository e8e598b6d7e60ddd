import hashlib
import json
import runpy
import shutil
import subprocess
import sys
import zipfile
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import attnrewrite
import examples.own_codec  # noqa: F401
from attnrewrite import InputError, PlanError, UnsupportedModel
from attnrewrite.exporting import ExportMismatch, check_export, formats
from attnrewrite.exporting.folder import Destination
from attnrewrite.exporting.manifest import Interface, Manifest
from attnrewrite.model import parts_of
from tests.helpers import (
    CHAT_TEMPLATE,
    ROOT,
    assert_close,
    byte_tokenizer,
    default_dtype,
    dense_logits,
    kept_tokens_logits,
    mean_kl,
    own_logits,
    random_ids,
    run_cli,
    save_with_tokenizer,
    shared_model,
)
from tests.tiny_hybrids import tiny_hybrid
from tests.tiny_models import tiny_model

onnx, onnxruntime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))

EXAMPLE = ROOT / "examples" / "onnx_generate.py"
ONE_LAYER = {"num_hidden_layers": 1}
STREAMING = {"window": {"size": 60, "sinks": 4}, "buckets": {"size": 32}}
WITHOUT_US = "import sys; sys.modules.update(attnrewrite=None, transformers=None)\n"


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Exported:
    """An export, driven by its manifest alone."""

    def __init__(self, folder):
        self.manifest = manifest_of(folder)
        if self.manifest["format"] == "pt2":
            self.run = torch.export.load(folder / "model.pt2").module()
            return
        session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
        names = [port["name"] for port in self.manifest["outputs"]]

        def run(inputs):
            outputs = session.run(names, {name: tensor.numpy() for name, tensor in inputs.items()})
            return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

        self.run = run

    def logits(self, ids, sizes=(), start=0, slots=None):
        """Of `ids` in pieces of these sizes and then the rest, on a cache that has all its slots from the start."""
        entries = self.manifest["cache"] + self.manifest.get("states", [])
        ports, cache = self.manifest["inputs"][4:], {}
        for entry, port in zip(entries, ports, strict=True):
            shape = len(ids), *(slots or entry["capacity"] if isinstance(x, str) else x for x in port["shape"][1:])
            cache[entry["input"]] = torch.zeros(shape, dtype=getattr(torch, port["dtype"]))
        logits = []
        for piece in ids.tensor_split(np.cumsum(sizes, dtype=int).tolist(), 1):
            batch, width = piece.shape
            inputs = {
                "input_ids": piece.contiguous(),
                "input_lengths": torch.full((batch,), width),
                "past_lengths": torch.full((batch,), start),
                "logit_columns": torch.arange(width).repeat(batch, 1),
            }
            outputs = self.run(inputs | cache)
            cache, start = {entry["input"]: outputs[entry["output"]] for entry in entries}, start + width
            logits.append(outputs["logits"])
        return torch.cat(logits, 1)


def exported(model, plan, folder, format="onnx", **options):
    attnrewrite.export(model, plan, folder, format=format, **options)
    return Exported(folder)


@pytest.fixture(scope="module")
def streaming(tmp_path_factory):
    """A one-layer Llama with tied weights, and what the command makes of it under a window."""
    root, model = (
        tmp_path_factory.mktemp("streaming"),
        tiny_model("llama", vocab_size=259, tie_word_embeddings=True, **ONE_LAYER),
    )
    source, out = save_with_tokenizer(model, root / "model"), root / "new" / "export"
    attnrewrite.Plan.load(STREAMING).save(root / "plan.json")
    outcome = run_cli("export", source, "--plan", root / "plan.json", "--out", out, "--device", "cpu")
    assert outcome.code == 0, outcome.err
    return model, source, out, outcome


# What is written.


def test_command_reports_each_stage_of_its_check(streaming):
    lines = [" ".join(line.split()) for line in streaming[3].out.splitlines()]
    for stage in ("prefill", "decode", "bucket change", "past the window", "padded batch"):
        assert any(line.startswith(f"{stage} compiled model") for line in lines)
    # The plan is exact until the window is full.
    assert any(line.startswith("bucket change original model") for line in lines)


def test_manifest_describes_the_file(streaming):
    out = streaming[2]
    manifest, session = manifest_of(out), onnxruntime.InferenceSession(out / "model.onnx")
    assert [manifest[key] for key in ("version", "opset", "buckets", "max_length")] == [1, 18, [32, 64], None]
    assert manifest["inputs"][4] == {
        "name": "past_key_values.0.key",
        "shape": ["batch", 2, "slots_64", 16],
        "dtype": "float32",
    }
    assert [port["name"] for port in manifest["outputs"]] == ["logits", "present.0.key", "present.0.value"]
    types = {"int64": "tensor(int64)", "float32": "tensor(float)"}
    for ports, own in ((manifest["inputs"], session.get_inputs()), (manifest["outputs"], session.get_outputs())):
        assert [(p["name"], p["shape"], types[p["dtype"]]) for p in ports] == [(p.name, p.shape, p.type) for p in own]
    assert {*manifest["files"], "manifest.json"} == set(contents(out)) >= {"tokenizer.json", "model.onnx"}
    assert manifest["files"]["model.onnx"] == hashlib.sha256((out / "model.onnx").read_bytes()).hexdigest()


def test_onnx_has_standard_ops_and_each_weight_once(streaming):
    model, _, out, _ = streaming
    proto = onnx.load(out / "model.onnx")
    onnx.checker.check_model(proto, full_check=True)
    assert "CastLike" not in {node.op_type for node in proto.graph.node}
    assert {node.domain for node in proto.graph.node} == {""} and not proto.functions
    stored = sum(onnx.numpy_helper.to_array(weight).size for weight in proto.graph.initializer)
    assert 0 <= stored - model.num_parameters() < 100
    assert str(ROOT).encode() not in (out / "model.onnx").read_bytes()
    constants = {weight.name for weight in proto.graph.initializer}
    # Quantisers look for these: the seven of the layer, and not the tied head.
    assert sum(node.op_type == "MatMul" and node.input[1] in constants for node in proto.graph.node) == 7


def test_large_weights_go_beside_the_graph_at_another_opset(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_MOST_INLINE_BYTES", 1000)
    model, ids = tiny_model("gpt2", n_layer=1), random_ids(1, 40)
    attnrewrite.export(model, None, tmp_path / "first", opset=21, max_length=40)
    out = (tmp_path / "first").rename(tmp_path / "moved")
    assert 0.95 < (out / "model.onnx.data").stat().st_size / (4 * model.num_parameters()) < 1.05
    assert [opset.version for opset in onnx.load(out / "model.onnx").opset_import] == [21]
    run = Exported(out)
    assert (run.manifest["buckets"], run.manifest["max_length"]) == ([40], 40)
    assert_close(run.logits(ids, [30, 1]), own_logits(model, ids))
    assert run.logits(random_ids(1, 41), [40])[0, 40].isnan().all()


def test_example_needs_neither_torch_nor_us(streaming):
    model, _, out, _ = streaming
    tokenizer, prompt = byte_tokenizer(), "It was the best of times"
    row = tokenizer(prompt)["input_ids"]
    while len(row) < len(prompt) + 70 and row[-1] != tokenizer.eos_token_id:
        row.append(int(kept_tokens_logits(model, torch.tensor(row), len(row) - 1, 4, 60).argmax()))
    assert len(row) > 64
    script = (
        f"{WITHOUT_US}sys.modules['torch'] = None; import runpy; runpy.run_path({str(EXAMPLE)!r}, None, '__main__')"
    )
    text = python("-X", "utf8", "-c", script, out, prompt, "--max-new-tokens", 70)
    assert text.split() == tokenizer.decode(row[len(prompt) :], skip_special_tokens=True).split()


def test_the_manifest_knows_every_end_of_a_reply_and_ambient_state_stays_out(tmp_path):
    model, tokenizer = tiny_model("mpt", **ONE_LAYER), byte_tokenizer(CHAT_TEMPLATE.replace("<end>", "<pad>"))
    model.generation_config.update(eos_token_id=7, stop_strings="b c")
    with default_dtype(torch.float16), torch.autocast("cpu", torch.bfloat16):
        attnrewrite.export(model, None, tmp_path, format="pt2", tokenizer=tokenizer)
    run, ids = Exported(tmp_path), random_ids(1, 40)
    assert_close(run.logits(ids), own_logits(model, ids))
    assert (run.manifest["eos_token_ids"], run.manifest["stop_strings"]) == ([7, 2, 0], ["b c"])
    until_the_end = runpy.run_path(str(EXAMPLE))["until_the_end"]
    for text, kept in (("ab cd", "ab c"), ("ab<pad>c", "ab")):
        said = until_the_end(iter(tokenizer(text).input_ids), run.manifest, tokenizer.backend_tokenizer)
        assert tokenizer.decode(said) == kept


# What it computes.


def test_window_equals_the_model_on_the_kept_tokens(streaming):
    model, _, out, _ = streaming
    ids = random_ids(2, 300)
    logits = Exported(out).logits(ids, [2, 1, 60, 1, 1, 150, 1])  # One piece is wider than the ring.
    for step in (0, 3, 63, 64, 65, 130, 214, 215, 299):
        assert_close(logits[1, step], kept_tokens_logits(model, ids[1], step, 4, 60))


def test_stream_stays_precise_far_from_its_start(streaming):
    run, ids = Exported(streaming[2]), random_ids(1, 70)
    near, far = (run.logits(ids, start=start)[0, 60:] for start in (64, 500_000_000))
    assert_close(far, near)


def test_too_few_slots_give_nan_and_not_plausible_logits(streaming):
    logits = Exported(streaming[2]).logits(random_ids(1, 33), [32], slots=32)
    assert logits[0, :32].isfinite().all() and logits[0, 32].isnan().all()


def test_spans_for_each_head_equal_a_dense_mask(tmp_path):
    model, ids = tiny_model("llama", **ONE_LAYER), random_ids(2, 160)
    run = exported(model, {"window": {"size": [[8, 16, 32, "full"]], "sinks": 2}}, tmp_path, max_length=200)
    capacities = {entry["input"]: entry["capacity"] for entry in run.manifest["cache"]}
    assert (capacities["past_key_values.0.0.key"], capacities["past_key_values.0.1.key"]) == (64, 200)
    assert_close(run.logits(ids, [70, 1, 1, 85]), dense_logits(model, ids, [[8, 16, 32, None]], sinks=2))


@pytest.mark.parametrize("format", ["onnx", "pt2"])
@pytest.mark.first_cases(1)
def test_many_heads_and_a_large_vocabulary(tmp_path, format):
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 8, "hidden_size": 32}
    model, ids = tiny_model("llama", vocab_size=160_984, **sizes, **ONE_LAYER), random_ids(1, 70) * 760
    run = exported(model, None, tmp_path, format)
    assert run.manifest["inputs"][4]["shape"] == ["batch", 4, "slots_512", 8]
    assert_close(run.logits(ids, [60, 1, 1]), own_logits(model, ids))


@pytest.mark.parametrize(
    ("family", "format", "overrides"),
    [
        ("mixtral", "onnx", {}),
        ("gpt_oss", "pt2", {"layer_types": ["sliding_attention"]}),  # and sink logits
        ("gemma2", "pt2", {"layer_types": ["sliding_attention"], "attn_logit_softcapping": 0.05}),
        ("bloom", "pt2", {}),  # ALiBi
    ],
)
@pytest.mark.first_cases(2)
def test_routing_and_features_hold_on_new_prompts(tmp_path, family, format, overrides):
    model = tiny_model(family, **ONE_LAYER, **overrides)
    run = exported(model, None, tmp_path, format)
    for length in (1, 9, 40):
        ids = random_ids(1, length, seed=length)
        assert_close(run.logits(ids), own_logits(model, ids))


@pytest.mark.parametrize(
    ("family", "format", "overrides"),
    [
        ("qwen3_next", "onnx", {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}),
        ("falcon_h1", "pt2", ONE_LAYER),
        ("mamba", "onnx", ONE_LAYER),
    ],
)
@pytest.mark.first_cases(1)
def test_states_are_inputs_and_outputs(tmp_path, family, format, overrides):
    model, ids = tiny_hybrid(family, **overrides), random_ids(2, 200)
    run = exported(model, None, tmp_path, format)
    assert run.manifest["version"] == 2 and bool(run.manifest["cache"]) == (family != "mamba")
    assert run.manifest["states"] == [{"input": f"past.state.{n}", "output": f"present.state.{n}"} for n in (0, 1)]
    assert_close(run.logits(ids, [1, 2, 150, 1]), own_logits(model, ids), 2e-4)
    assert str(ROOT).encode() not in (tmp_path / f"model.{format}").read_bytes()
    if format == "onnx":
        tokens = islice(runpy.run_path(str(EXAMPLE))["Model"](tmp_path).generate(ids[0, :9].tolist()), 6)
        wanted = model.generate(ids[:1, :9], max_new_tokens=6, min_new_tokens=6, do_sample=False, use_cache=False)
        assert list(tokens) == wanted[0, 9:].tolist()


@pytest.mark.parametrize(
    ("format", "plan", "parts"),
    [
        ("onnx", {"kv": {"format": "int4", "exact": 8}}, {"0.0.key": "uint8", "0.0.key_scale": "float32"}),
        ("onnx", {"bell": {"exact": 0}}, {"0.value": "uint8", "0.value_1": "float32"}),
        ("pt2", {"kv": {"format": "int8"}}, {"0.key": "uint8", "0.key_scale": "bfloat16"}),
    ],
)
@pytest.mark.first_cases(1)
def test_a_cache_of_codes(tmp_path, format, plan, parts):
    model, ids = shared_model("llama", **ONE_LAYER), random_ids(2, 100)
    run = exported(model, plan, tmp_path, format, max_length=100)
    dtypes = {port["name"].removeprefix("past_key_values."): port["dtype"] for port in run.manifest["inputs"]}
    assert run.manifest["version"] == 1 and parts.items() <= dtypes.items()
    got, wanted = run.logits(ids, [1, 80, 1]), attnrewrite.compile(model, plan)(ids).logits
    assert mean_kl(wanted, got) < mean_kl(own_logits(model, ids), got) / 10


PASSES = """
import torch
from attnrewrite.passes import MaskMod, ScoreMod

TABLE = torch.arange(4 * 50.0).view(4, 50).sin()


def gaps(b, h, q, k):  # Some of the first queries see no key.
    return ((q - k) % 3 == h % 3) & (q - k < 40)


def bias(score, b, h, q, k):
    return score + TABLE[h, q - k] - torch.log2(q - k + 1).floor()


passes = [MaskMod(gaps), ScoreMod(bias)]
"""


def test_passes_go_into_the_file_and_a_check_asks_for_them(streaming, tmp_path):
    model, source, _, _ = streaming
    (tmp_path / "own.py").write_text(PASSES)
    own = runpy.run_path(str(tmp_path / "own.py"))
    out = tmp_path / "out"
    command = ["export", source, "--out", out, "--device", "cpu"]
    outcome = run_cli(*command, "--passes", tmp_path / "own.py")
    assert outcome.code == 0, outcome.err
    assert manifest_of(out).keys() == manifest_of(ROOT / "tests" / "released" / "export").keys()

    def attend(module, q, k, v, attention_mask, scaling, **_):
        h, t, j = torch.arange(4)[:, None, None], torch.arange(100)[:, None], torch.arange(100)
        seen = (j <= t) & own["gaps"](None, h, t, j)
        scores = own["bias"](q.double() @ k.double().repeat_interleave(2, 1).mT * scaling, None, h, t, j.where(seen, t))
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
        return (weights @ v.double().repeat_interleave(2, 1)).float().transpose(1, 2), None

    ids = random_ids(2, 100)
    AttentionInterface.register("exported_passes", attend)
    with mock.patch.object(model.config, "_attn_implementation_internal", "exported_passes"):
        assert_close(Exported(out).logits(ids, [1, 1, 70, 1]), own_logits(model, ids))

    refused = run_cli(*command, "--check-only")
    assert refused.code == 2 and "--passes FILE" in " ".join(refused.err.split())
    with pytest.raises(InputError, match="not given: score"):
        check_export(model, None, out, passes=own["passes"][:1])
    assert check_export(model, None, out, passes=own["passes"])


def test_fp8_program_is_saved_and_generates_in_a_new_process(tmp_path):
    model, ids = tiny_model("llama", **ONE_LAYER), random_ids(1, 10)
    plan = {"fp8": {"kv": True}, "buckets": {"lengths": [32, 64]}}
    attnrewrite.export(model, plan, tmp_path, format="pt2")
    script = f"""{WITHOUT_US}
import json, torch
manifest = json.load(open(sys.argv[1] + "/manifest.json"))
run, row, seen = torch.export.load(sys.argv[1] + "/model.pt2").module(), {ids[0].tolist()}, 0
cache = {{p["name"]: torch.zeros(1, p["shape"][1], 32, p["shape"][3], dtype=getattr(torch, p["dtype"]))
         for p in manifest["inputs"][4:]}}
while len(row) < 50:
    if len(row) == 33:
        cache = {{name: torch.cat([past, torch.zeros_like(past)], 2) for name, past in cache.items()}}
    new = len(row) - seen
    inputs = dict(input_ids=[row[seen:]], input_lengths=[new], past_lengths=[seen], logit_columns=[[new - 1]])
    out = run({{name: torch.tensor(value) for name, value in inputs.items()}} | cache)
    cache, seen = {{entry["input"]: out[entry["output"]] for entry in manifest["cache"]}}, len(row)
    row.append(int(out["logits"].argmax()))
print(json.dumps([row, str(cache["past_key_values.0.key"].dtype)]))
"""
    row, dtype = json.loads(python("-c", script, tmp_path))
    fast = attnrewrite.compile(model, plan)
    assert row == fast.generate(ids, max_new_tokens=40, eos_token_id=None, do_sample=False)[0].tolist()
    assert dtype == "torch.float8_e4m3fn" and fast.report.layers[0].cache_dtype in dtype


def test_fp8_attention_with_static_scales(tmp_path):
    from attnrewrite.plan.calibration import Calibration

    model, ids = tiny_model("llama", **ONE_LAYER), random_ids(1, 40)
    largest = torch.tensor([3.0, 3.0, 3.0, 1.0])[:, None].repeat(1, 4)  # Small enough to clip.
    Calibration.of(model, parts_of(attnrewrite.compile(model)).planned.layers, [largest]).save(tmp_path / "scales.json")
    plan = {"fp8": {"attention": True, "scales": tmp_path / "scales.json"}, "window": {"size": 20, "sinks": 2}}
    logits = exported(model, plan, tmp_path / "out", "pt2").logits(ids, [30, 1])
    errors = (logits - attnrewrite.compile(model, plan)(ids).logits).abs().amax(-1)
    assert errors.median() < 1e-4 < (logits - own_logits(model, ids))[:, :20].abs().amax(-1).median()


@pytest.mark.models
def test_smollm2_generates_the_compiled_models_tokens(tmp_path):
    name, plan = "HuggingFaceTB/SmolLM2-135M-Instruct", {"window": {"size": 124, "sinks": 4}}
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)("Once upon a time, in a town by the sea,", return_tensors="pt").input_ids
    print(*attnrewrite.export(model, plan, tmp_path), sep="\n")
    assert (tmp_path / "tokenizer.json").exists()
    assert (tmp_path / "model.onnx").stat().st_size < 1.02 * 4 * model.num_parameters()
    tokens = list(islice(runpy.run_path(str(EXAMPLE))["Model"](tmp_path).generate(ids[0].tolist()), 200))
    expected = attnrewrite.compile(model, plan).generate(ids, max_new_tokens=200, eos_token_id=None, do_sample=False)
    assert tokens == expected[0, ids.shape[1] :].tolist()


# The check.


def zero_a_projection(folder, weight):
    if (path := folder / "model.onnx").exists():
        before = path.read_bytes()
        assert before.count(weight) == 1
        path.write_bytes(before.replace(weight, bytes(len(weight))))
        return
    with zipfile.ZipFile(folder / "model.pt2") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    assert list(entries.values()).count(weight) == 1
    with zipfile.ZipFile(folder / "model.pt2", "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, bytes(len(weight)) if content == weight else content)


@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_qwen3_without_a_tokenizer_matches_and_a_zeroed_copy_fails(tmp_path, format):
    model, source, out = (
        tiny_model("qwen3", layer_types=["full_attention"], **ONE_LAYER),
        tmp_path / "model",
        tmp_path / "out",
    )
    model.save_pretrained(source)
    outcome = run_cli("export", source, "--format", format, "--out", out, "--device", "cpu")
    assert outcome.code == 0 and "without a tokenizer" in outcome.err
    assert set(contents(out)) == {"manifest.json", f"model.{format}"}
    run = Exported(out)
    for length in (1, 7, 50):
        assert_close(run.logits(random_ids(1, length)), own_logits(model, random_ids(1, length)))

    copy = shutil.copytree(out, tmp_path / "copy")
    check = ["export", source, "--out", copy, "--check-only", "--device", "cpu"]
    if format == "pt2":
        refused = run_cli(*check)
        assert refused.code == 2 and "--trust-remote-code" in refused.err
        check.append("--trust-remote-code")
    assert run_cli(*check).code == 0
    weight = model.model.layers[0].self_attn.v_proj.weight.detach().numpy()
    zero_a_projection(copy, (weight.T if format == "onnx" else weight).tobytes())  # ONNX has it as MatMul reads it.
    failed = run_cli(*check)
    assert failed.code == 1 and "logits are wrong" in failed.err and not failed.out


def test_check_tells_another_plan_and_a_damaged_file(streaming, tmp_path):
    model, _, out, _ = streaming
    with pytest.raises(ExportMismatch, match="differ in"):
        check_export(model, {}, out)
    with pytest.raises(ExportMismatch, match="past the window") as caught:
        check_export(model, STREAMING | {"window": {"size": 59, "sinks": 4}}, out)
    assert "prefill" not in str(caught.value)
    copy = shutil.copytree(out, tmp_path / "copy")
    (copy / "model.onnx").write_bytes((out / "model.onnx").read_bytes()[:1000])
    with pytest.raises(ExportMismatch, match="does not load"):
        check_export(model, None, copy)


def test_cache_that_is_never_written_fails_and_leaves_the_folder(streaming, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "attnrewrite.backends.portable.frame.vectors_at", lambda joined, at: joined.sum(2, True) * 0 * at[..., None]
    )
    (tmp_path / "notes.txt").write_text("mine")
    outcome = run_cli("export", streaming[1], "--format", "pt2", "--out", tmp_path, "--device", "cpu")
    assert outcome.code == 1 and "decode: largest error" in outcome.err
    assert contents(tmp_path) == {"notes.txt": b"mine"}


# What is refused.


@pytest.mark.parametrize(
    ("plan", "options", "error", "message"),
    [
        ("fp8", {}, PlanError, "cannot hold FP8.*pt2"),
        ({"parallel": {"tensor": 2}}, {}, PlanError, "one process"),
        (None, {"max_length": 1000}, PlanError, "table of positions.*512 or less"),
        (None, {"max_length": 0}, PlanError, "max_length is 0"),
        (None, {"format": "gguf"}, InputError, "onnx or pt2"),
        (None, {"opset": 15}, InputError, "from 18"),
        (None, {"format": "pt2", "opset": 18}, InputError, "leave it out"),
        (None, {"tokenizer": 3}, InputError, "tokenizer is"),
    ],
)
def test_bad_requests_write_nothing(tmp_path, plan, options, error, message):
    with pytest.raises(error, match=message):
        attnrewrite.export(shared_model("gpt2", n_layer=1), plan, tmp_path / "a" / "b", **options)
    assert not contents(tmp_path)


def test_bfloat16_is_refused_for_onnx(tmp_path):
    with pytest.raises(UnsupportedModel, match="bfloat16"):
        attnrewrite.export(tiny_model("llama", **ONE_LAYER).bfloat16(), None, tmp_path)


def test_observers_are_refused(tmp_path):
    config = tmp_path / "measure.json"
    config.write_text(json.dumps({"mode": "MEASURE", "dump_stats_path": str(tmp_path / "stats")}))
    with pytest.raises(PlanError, match="measures"):
        attnrewrite.export(shared_model("gpt2", n_layer=1), {"fp8": {"quant_config": config}}, tmp_path / "out")
    assert list(contents(tmp_path)) == ["measure.json"]


def test_opaque_modules_are_refused(tmp_path):
    class Packed(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.weight = nn.Parameter((linear.weight * 100).to(torch.int8), requires_grad=False)

        def forward(self, x):
            return x @ self.weight.T.float() / 100

    model = tiny_model("llama", **ONE_LAYER)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = Packed(mlp.up_proj)
    with pytest.raises(UnsupportedModel, match=r"mlp\.up_proj runs as Python"):
        attnrewrite.export(model, None, tmp_path, format="pt2")


def test_missing_packages_are_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(attnrewrite.BackendUnavailable, match=r"needs onnxscript: pip install onnxscript"):
        attnrewrite.export(shared_model("gpt2", n_layer=1), None, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "format version 3"), ({"inputs": 3}, "damaged"), ({"kind": "app"}, "not written by")],
)
def test_unreadable_manifests_are_bad_input(streaming, tmp_path, change, message):
    (tmp_path / "manifest.json").write_text(json.dumps(manifest_of(streaming[2]) | change))
    outcome = run_cli("export", streaming[1], "--out", tmp_path, "--check-only")
    assert outcome.code == 2 and message in outcome.err


# The folder.


def publish(folder, files, format="onnx"):
    destination = Destination(folder, format)
    with destination.staging() as staged:
        for name, text in files.items():
            (staged / name).write_text(text)
        Manifest(format, None, "", {}, [], Interface([], [], [], [], None), destination.digests(staged)).save(staged)


def test_second_export_replaces_only_the_first(tmp_path):
    for name in ("notes.txt", "tokenizer.json"):
        (tmp_path / name).write_text("mine")
    publish(tmp_path, {"model.onnx": "old", "model.onnx.data": "old", "tokenizer.json": "mine"})
    publish(tmp_path, {"model.onnx": "new"})
    found = contents(tmp_path)
    assert found.pop("manifest.json")
    assert found == {"notes.txt": b"mine", "tokenizer.json": b"mine", "model.onnx": b"new"}


def test_users_files_are_never_overwritten(streaming, tmp_path):
    model, _, out, _ = streaming
    edited = shutil.copytree(out, tmp_path / "edited")
    (edited / "model.onnx").write_text("quantised by its owner")
    (tmp_path / "tokenizer.json").write_text("mine")
    before = contents(tmp_path)
    for folder, options, message in (
        (edited, {}, r"model\.onnx would be overwritten"),
        (edited, {"format": "pt2"}, "holds an export in the onnx format"),
        (tmp_path, {"tokenizer": byte_tokenizer()}, r"tokenizer\.json would be overwritten"),
        (tmp_path / "tokenizer.json", {}, "is a file"),
    ):
        with pytest.raises(InputError, match=message):
            attnrewrite.export(model, None, folder, **options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failing", range(4))
def test_interruption_while_moving_restores_the_earlier_export(tmp_path, monkeypatch, failing):
    publish(tmp_path, {"model.onnx": "old"})
    before, rename, moves = contents(tmp_path), Path.rename, iter(range(99))

    def interrupted(source, target):
        if next(moves) == failing:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        publish(tmp_path, {"model.onnx": "new"})
    assert contents(tmp_path) == before
