"""llama.cpp as a contender for `bench`, through the packages llama-cpp-python and gguf."""

import tempfile
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attnrewrite.errors import InputError
from attnrewrite.runtime.selfcheck import original_logits

_TYPES = {"int8": "Q8_0", "int4": "Q4_0", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_MOST_ERROR = {"Q4_0": 0.8, "Q8_0": 0.2}
_STACKED = {"gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"), "down_proj": ("ffn_down_exps",)}


def is_installed() -> bool:
    return bool(find_spec("llama_cpp") and find_spec("gguf"))


class LlamaCpp:
    """The model is written as llama.cpp's own Llama, with or without experts. Its logits show whether it is one."""

    def __init__(self, model: nn.Module, weights: str | None = None) -> None:
        self.model: Any = model
        self.type = _TYPES.get(weights or self.model.dtype, "F32")
        self.name = f"llama.cpp {self.type}"
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "model.gguf")
        self.context: Any = None

    def start(self, ids: Tensor, room: int) -> tuple[Tensor, Any]:
        import llama_cpp

        if len(ids) > 1 or not ids.is_cpu:
            raise InputError("it is timed only at batch 1 on a CPU")
        if not self.path.exists():
            _write(self.model, self.type, self.path)
        if self.context is None or self.context.n_ctx() < ids.shape[1] + room:
            threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
            length = ids.shape[1] + room
            self.context = llama_cpp.Llama(str(self.path), n_ctx=length, flash_attn=True, verbose=False, **threads)
            weakref.finalize(self, self.context.close)  # At exit its own clean-up would come too late.
            self._check(ids[:, :16])
        self.context.reset()
        return self.step(ids, None), None

    def step(self, token: Tensor, cache: Any) -> Tensor:
        import llama_cpp

        self.context.eval(token[0].tolist())
        logits = llama_cpp.llama_get_logits_ith(self.context.ctx, -1)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (1, 1, self.context.n_vocab())))

    def cache_bytes(self, cache: Any) -> int:
        """It keeps keys and values in float16."""
        config = self.model.config
        heads = config.num_hidden_layers * config.num_key_value_heads
        return int(self.context.n_ctx() * heads * _head_size(config) * 4)

    def _check(self, ids: Tensor) -> None:
        got, expected = self.step(ids, None)[0, 0], original_logits(self.model, ids)[0, -1].float()
        if not (got - expected).norm() <= _MOST_ERROR.get(self.type, 0.1) * expected.norm():
            raise InputError("its Llama does not compute what this model does")


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _write(model: Any, kind: str, path: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_size(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if experts := getattr(config, "num_local_experts", 0):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    for name, weight in _tensors(model):
        # As under [weights], the head has at least 8 bits and a router stays wide.
        own = "Q8_0" if kind == "Q4_0" and not name.startswith("blk") else kind
        stored = gguf.GGMLQuantizationType["F32" if weight.dim() == 1 or "gate_inp" in name else own]
        writer.add_tensor(name, gguf.quantize(weight.detach().float().contiguous().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(model: Any) -> list[tuple[str, Tensor]]:
    import gguf

    names, found = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers), []
    for path, weight in model.named_parameters():
        if stacked := _STACKED.get(path.rpartition(".experts.")[2]):
            parts = zip(stacked, weight.chunk(len(stacked), 1), strict=True)
            found += [(f"blk.{path.split('.')[2]}.{name}.weight", part) for name, part in parts]
            continue
        name = names.get_name(path.replace(".mlp.gate.", ".block_sparse_moe.gate."), (".weight", ".bias"))
        if name is None:
            raise InputError(f"its Llama has no place for {path}")
        # It rotates neighbouring channels, and transformers a head's halves.
        if ".attn_q." in name or ".attn_k." in name:
            weight = weight.unflatten(0, (-1, 2, _head_size(model.config) // 2)).transpose(1, 2).flatten(0, 2)
        found.append((name, weight))
    return found
