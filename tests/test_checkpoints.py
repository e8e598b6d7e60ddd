"""Checkpoints as people publish and edit them: loaded whole, or refused with the cause."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import attnrewrite
from attnrewrite import InputError, UnsupportedModel
from attnrewrite.hf.loading import Checkpoint
from tests.helpers import assert_close, byte_tokenizer, in_chunks, own_logits, random_ids, run_cli
from tests.tiny_models import tiny_model

CPU = torch.device("cpu")


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


def load(folder):
    return Checkpoint(str(folder)).model(CPU, torch.float32)


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_generation_config_is_read_as_editors_save_it(folder, encoding):
    (path := folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}', encoding)
    assert load(folder).generation_config.eos_token_id == [2, 7]
    path.write_text('{"eos_token_id": [2, 7],}', encoding)
    with pytest.raises(InputError, match=r"generation_config\.json is damaged"):
        load(folder)


def test_a_chat_template_loses_its_byte_order_mark(folder):
    (path := folder / "chat_template.jinja").write_text(template := path.read_text(), "utf-8-sig")
    assert Checkpoint(str(folder)).tokenizer().chat_template == template


@pytest.mark.parametrize(
    ("key", "matters"),
    [
        ("model.layers.0.self_attn.q_proj.weight_scale", True),
        ("model.layers.0.self_attn.q_proj.bias", True),
        ("model.layers.0.self_attn.q_norm.weight", True),
        ("model.layers.7.mlp.up_proj.weight", True),
        ("lm_head.bias", True),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("model.layers.0.self_attn.bias", False),
        ("v_head.summary.weight", False),
    ],
)
def test_a_tensor_that_the_model_has_no_place_for(folder, key, matters):
    path = folder / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(path).items()} | {key: torch.ones(1)}, path, {"format": "pt"})
    if matters:
        with pytest.raises(InputError, match=f"{key} for which its model has no place"):
            load(folder)
    else:
        assert isinstance(load(folder), transformers.LlamaForCausalLM)


def test_an_unknown_method_of_quantisation_is_refused_from_python_too(folder):
    edit_config(folder, quantization_config={"quant_method": "a_new_one"})
    result = run_cli("verify", folder)
    assert result.code == 2 and "without its scales" in result.err
    with pytest.raises(UnsupportedModel, match="without its scales"):
        attnrewrite.compile(transformers.AutoModelForCausalLM.from_pretrained(folder))


def compress(model, folder, preset, **config):
    library = pytest.importorskip("compressed_tensors")
    groups = {"all": library.quantization.preset_name_to_scheme(preset, ["Linear"])}
    settings = library.QuantizationConfig(config_groups=groups, ignore=["lm_head"], **config)
    library.quantization.apply_quantization_config(model, settings)
    for name, tensor in model.named_parameters():
        if name.endswith(("_scale", "zero_point")):
            tensor.fill_(0 if "zero" in name else 1 if "global" in name else 2**-3 if "FP4" in preset else 2**-6)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return lambda **options: transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def test_a_kv_cache_scheme_rounds_as_in_transformers(tmp_path):
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
    loaded, ids = compress(tiny_model("llama"), tmp_path, "FP8", kv_cache_scheme=scheme), random_ids(1, 30)
    assert_close(in_chunks(attnrewrite.compile(loaded()), ids, [9, 1, 1]), own_logits(loaded(), ids))


@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4A16"])
def test_fp4_weights_run_in_float32(preset, tmp_path):
    loaded, ids = compress(tiny_model("llama").bfloat16(), tmp_path, preset), random_ids(1, 30)
    own_logits(unpacked := loaded(), ids)
    assert_close(
        in_chunks(attnrewrite.compile(loaded(dtype=torch.float32)), ids, [9, 1]),
        own_logits(torch.nn.Module.float(unpacked), ids),
    )


def test_rotations_that_transformers_leaves_out_are_refused(tmp_path):
    loaded = compress(tiny_model("llama"), tmp_path, "FP8")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    settings["transform_config"] = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(UnsupportedModel, match="transform_config"):
        attnrewrite.compile(loaded())


def test_the_command_line_opens_a_gguf_file(tmp_path):
    pytest.importorskip("gguf")
    from attnrewrite.bench.llama_cpp import _write

    model, path = tiny_model("llama", vocab_size=259, tie_word_embeddings=False), tmp_path / "model.gguf"
    _write(model, "F32", path)
    byte_tokenizer().save_pretrained(tmp_path / "words")
    model.save_pretrained(tmp_path / "words")
    options = ["--tokenizer", tmp_path / "words", "--prompt", "Hello", "--max-new-tokens", 8]
    expected = run_cli("generate", tmp_path / "words", *options)
    assert expected.out.strip() and run_cli("generate", path, *options).out == expected.out
    assert "does not exist" in run_cli("generate", tmp_path / "other.gguf", *options).err


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.mark.parametrize(
    ("auto", "config", "reason"),
    [
        ("AutoModel", transformers.BertConfig(**SMALL), "an encoder, in which"),
        ("AutoModelForMaskedLM", transformers.DistilBertConfig(dim=16, n_layers=1, n_heads=2), "an encoder, in which"),
        ("AutoModel", transformers.T5Config(d_model=16, num_layers=1), "an encoder-decoder"),
        ("AutoModel", transformers.WhisperConfig(d_model=12, encoder_layers=1, decoder_layers=1), "an encoder-decoder"),
        ("AutoModel", transformers.ViTConfig(**SMALL), "no causal language model"),
    ],
)
def test_another_kind_of_model_gets_one_reason_everywhere(auto, config, reason, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModel, match=reason) as refusal:
        attnrewrite.compile(getattr(transformers, auto).from_config(config))
    assert run_cli("inspect", tmp_path).err.strip() == f"error: {refusal.value}"


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "gptj", "xglm"])
def test_a_model_without_weights_allocates_none_and_keeps_its_tables(family, tmp_path):
    model = tiny_model(family, vocab_size=2**14, max_position_embeddings=2**13)
    model.config.save_pretrained(tmp_path)
    with torch.profiler.profile(profile_memory=True) as profile:
        blank = Checkpoint(str(tmp_path)).weightless_model(torch.float32)
    torch.testing.assert_close(list(blank.buffers()), list(model.buffers()))
    assert max(event.self_cpu_memory_usage for event in profile.events()) < model.get_input_embeddings().weight.nbytes
