"""Loads models and tokenizers from the hub or a folder, turning transformers' failures into our errors."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.utils import cached_file

from attnrewrite.errors import InputError
from attnrewrite.hf.images import takes_images
from attnrewrite.hf.kinds import refuse_other_kinds, refuse_skipped_quantisation, unused_that_matter
from attnrewrite.hf.own_code import failing_line, fill_unsaved, transformers_4_advice, without_initialisation
from attnrewrite.hf.weightless import without_weights
from attnrewrite.support.files import read_json

_SETTINGS, _ADAPTER_CONFIG = "generation_config.json", "adapter_config.json"


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's folder, which names the model that it changes."""

    folder: Path
    base: str
    revision: str | None

    @classmethod
    def find(cls, name: str) -> "Adapter | None":
        """None for anything but a folder that holds an adapter and no model of its own."""
        folder = Path(name)
        if not (folder / _ADAPTER_CONFIG).is_file() or (folder / "config.json").exists():
            return None
        config = read_json(folder / _ADAPTER_CONFIG, "the adapter's config")
        if (kind := config.get("peft_type")) != "LORA":
            raise InputError(f"{name} holds an adapter of the kind {kind}, and the command line loads only LoRA")
        if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
            raise InputError(f"{folder / _ADAPTER_CONFIG} names no model. Set base_model_name_or_path there.")
        if not find_spec("peft"):
            raise InputError("a LoRA adapter needs peft. Install the extra: pip install 'attnrewrite[lora]'")
        return cls(folder, base, config.get("revision"))

    def applied_to(self, model: nn.Module, merge: bool) -> nn.Module:
        """Merged, it costs no time. Quantised weights would round it away, so there it stays beside them."""
        from peft import PeftConfig, PeftModel

        config = PeftConfig.from_pretrained(str(self.folder))
        config.inference_mode = True
        adapted = PeftModel(model, config)  # type: ignore[arg-type]
        with warnings.catch_warnings(action="ignore"):  # peft only warns of weights that it has not placed.
            result = adapted.load_adapter(str(self.folder), "default", local_files_only=True)
        if keys := [*result.missing_keys, *result.unexpected_keys]:
            raise InputError(
                f"it does not fit {self.base} at {keys[0]}. "
                "If it was trained without the vision tower, pass --text-only."
            )
        whole: nn.Module = adapted.merge_and_unload() if merge else adapted.get_base_model()
        return whole.eval()


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    text_only: bool = False
    """Leave out a vision tower, where transformers has a class for the rest."""

    @cached_property
    def adapter(self) -> Adapter | None:
        return Adapter.find(self.name)

    @property
    def _base(self) -> "Checkpoint":
        assert self.adapter is not None
        base = replace(self, name=self.adapter.base, revision=self.revision or self.adapter.revision)
        if base.adapter:
            raise InputError(f"the adapter {self.name} names {base.name} as its model, and that is an adapter too")
        return base

    @property
    def _options(self) -> dict[str, Any]:
        options = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        return options | ({"gguf_file": Path(self.name).name} if self._is_gguf else {})

    @property
    def _is_gguf(self) -> bool:
        return self.name.lower().endswith(".gguf")

    @property
    def _place(self) -> str:
        """The folder, or the hub's repository, that holds the files."""
        return Path(self.name).parent.as_posix() if self._is_gguf else self.name

    def config(self) -> Any:
        if self.adapter:
            return self._base.config()
        looks_like_a_path = self.name.startswith((".", "/", "~")) or self._place.count("/") > 1
        if (looks_like_a_path or Path(self._place).is_dir()) and not Path(self.name).exists():
            raise InputError(f"the model {'file' if self._is_gguf else 'folder'} {self.name} does not exist")
        if self._is_gguf and not (find_spec("gguf") and find_spec("accelerate")):
            raise InputError(
                "a GGUF file needs two more packages. Install the extra: pip install 'attnrewrite[quantized]'"
            )
        with self._loading_model():
            config = AutoConfig.from_pretrained(self._place, **self._options)
        if not self._own_classes(config):
            refuse_other_kinds(config)
        return config

    def is_quantised(self) -> bool:
        return getattr(self.config(), "quantization_config", None) is not None

    def is_plain(self) -> bool:
        """Whether its weights are just those of the model that its config describes."""
        return not (self.adapter or self._is_gguf or self.is_quantised())

    def has_tower(self) -> bool:
        """Whether `model` gives a vision-language model."""
        return self._auto_class(self.config()) is AutoModelForImageTextToText

    def _own_classes(self, config: Any) -> Collection[str]:
        return getattr(config, "auto_map", {}) if self.trust_remote_code else {}

    def _auto_class(self, config: Any) -> Any:
        for auto in (AutoModelForCausalLM, AutoModelForImageTextToText):
            if auto.__name__ in self._own_classes(config):
                return auto
        whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
        text = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        is_text = text not in (None, whole) and (self.text_only or text.__name__ in (config.architectures or ()))
        return AutoModelForCausalLM if whole is None or is_text else AutoModelForImageTextToText

    def model(self, device: torch.device, dtype: torch.dtype | None, in_4bit: bool = False) -> nn.Module:
        if self.adapter:
            base = self._base.model(device, dtype, in_4bit)
            with _loading(f"the adapter {self.name}"):
                return self.adapter.applied_to(base, merge=not getattr(base, "is_quantized", False))
        config, options = self.config(), self._options
        refuse_skipped_quantisation(config)
        settings = self._generation_config()
        if in_4bit:
            if not (find_spec("bitsandbytes") and find_spec("accelerate")):
                raise InputError("--load-in-4bit needs two more packages: pip install bitsandbytes accelerate")
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype or _own_dtype(config)
            )
        if in_4bit or (device.type == "cuda" and find_spec("accelerate")):
            options["device_map"] = {"": device}
        auto = self._auto_class(config)
        has_own_code = auto.__name__ in self._own_classes(config)
        with self._loading_model(config), without_initialisation() if has_own_code else nullcontext():
            model, info = auto.from_pretrained(self._place, dtype=dtype or "auto", output_loading_info=True, **options)
        missing = sorted(info["missing_keys"])
        if has_own_code:
            missing = fill_unsaved(model, self.weightless_model(model.dtype))
        if missing:
            raise InputError(f"{self.name} has no weights for {missing[0]}, so it is not a whole causal language model")
        if unused := unused_that_matter(model, info["unexpected_keys"]):
            raise InputError(
                f"{self.name} has a tensor {unused[0]} for which its model has no place, so the model would compute "
                "something else. Check config.json, or whether the checkpoint needs --trust-remote-code."
            )
        if settings:
            model.generation_config = settings
        loaded: nn.Module = model if "device_map" in options else model.to(device)
        return loaded

    def _generation_config(self) -> Any:
        """transformers goes on without a word if it cannot read the file, and may not read it for own code."""
        if self._is_gguf:
            return None
        with self._loading_model():
            path = cached_file(
                self.name, _SETTINGS, revision=self.revision, _raise_exceptions_for_missing_entries=False
            )
        content = path and read_json(path, "the generation config")
        with _loading(f"the generation config {path}"):
            return transformers.GenerationConfig.from_dict(content) if content else None

    def random_model(self, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
        config = self.config()
        vars(config).pop("quantization_config", None)
        with self._loading_model(config), device:
            model: nn.Module = self._auto_class(config).from_config(
                config, dtype=dtype or _own_dtype(config), trust_remote_code=self.trust_remote_code
            )
        return model.eval()

    def weightless_model(self, dtype: torch.dtype | None) -> nn.Module:
        return without_weights(lambda: self.random_model(torch.device("cpu"), dtype))

    def _loading_model(self, config: Any = None) -> AbstractContextManager[None]:
        saved_by = getattr(config, "transformers_version", None)
        return _loading(f"the model {self.name}", own_code=self.trust_remote_code, saved_by=saved_by)

    def _leaves_to_base(self, *files: str) -> bool:
        return self.adapter is not None and not any((self.adapter.folder / name).exists() for name in files)

    def processor(self) -> Any:
        if self._leaves_to_base("processor_config.json", "preprocessor_config.json"):
            return self._base.processor()
        with _loading(f"a processor from {self.name}", own_code=self.trust_remote_code):
            processor = AutoProcessor.from_pretrained(self.name, **self._options)
        if not takes_images(processor):
            raise InputError(f"{self.name} has no files for an image processor. Name another with --tokenizer.")
        return _without_marks(processor)

    def tokenizer(self) -> Any:
        if self._leaves_to_base("tokenizer_config.json", "tokenizer.json"):
            return self._base.tokenizer()
        advice = "Name another with --tokenizer."
        with _loading(f"a tokenizer from {self.name}", advice, self.trust_remote_code):
            tokenizer = AutoTokenizer.from_pretrained(self._place, **self._options)
        if _is_blank(tokenizer):
            raise InputError(f"{self.name} has no tokenizer files. {advice}")
        return _without_marks(tokenizer)


def _without_marks(reader: Any) -> Any:
    """transformers leaves a byte-order mark in a chat template, from where it would begin every prompt."""
    if isinstance(templates := getattr(reader, "chat_template", None), dict):
        reader.chat_template = {name: text.removeprefix("\ufeff") for name, text in templates.items()}
    elif templates:
        reader.chat_template = templates.removeprefix("\ufeff")
    return reader


def tokenizer_on_disk(model: nn.Module) -> Any:
    """The tokenizer that came with a loaded model, if it can be had without the network."""
    if name := getattr(model, "name_or_path", ""):
        with suppress(OSError, ValueError):
            tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True, trust_remote_code=False)
            return None if not tokenizer or _is_blank(tokenizer) else tokenizer
    return None


def _is_blank(tokenizer: Any) -> bool:
    """For a folder with no tokenizer files, transformers builds one that knows only its special tokens."""
    return len(tokenizer) <= len(tokenizer.all_special_ids) + 1


def quiet_transformers(progress: bool) -> None:
    transformers.logging.set_verbosity_error()
    if not progress:
        transformers.logging.disable_progress_bar()


def _own_dtype(config: Any) -> torch.dtype:
    return config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32


@contextmanager
def _loading(what: str, advice: str = "", own_code: bool = False, saved_by: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Checkpoints fail in as many ways as they have formats, and may run their own code.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"loading {what} runs code that came with it. Read it, then pass --trust-remote-code."
            ) from None
        cause = " ".join(str(error).split())[:300]
        notes = [failing_line(error), transformers_4_advice(error, saved_by)] if own_code else []
        if any(notes):
            cause = " ".join([f"{type(error).__name__}: {cause.rstrip('.')}.", *filter(None, notes)])
        raise InputError(f"cannot load {what}: {cause} {advice}".strip()) from None
