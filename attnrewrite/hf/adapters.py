"""A LoRA adapter's folder, which names the model that it changes."""

import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from attnrewrite.errors import InputError
from attnrewrite.support.files import read_json

_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Adapter:
    folder: Path
    base: str
    revision: str | None

    @classmethod
    def find(cls, name: str) -> "Adapter | None":
        """None for anything but a folder that holds an adapter and no model of its own."""
        folder = Path(name)
        if not (folder / _CONFIG).is_file() or (folder / "config.json").exists():
            return None
        config = read_json(folder / _CONFIG, "the adapter's config")
        if (kind := config.get("peft_type")) != "LORA":
            raise InputError(f"{name} holds an adapter of the kind {kind}, and the command line loads only LoRA")
        if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
            raise InputError(f"{folder / _CONFIG} names no model. Set base_model_name_or_path there.")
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
        for key in [*result.missing_keys, *result.unexpected_keys]:
            raise InputError(
                f"it does not fit {self.base} at {key}. If it was trained without the vision tower, pass --text-only."
            )
        whole: nn.Module = adapted.merge_and_unload() if merge else adapted.get_base_model()
        return whole.eval()
