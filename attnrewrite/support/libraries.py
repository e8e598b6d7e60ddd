"""Tells the code of the libraries that we know from all other code, which is the *model's own*."""

import base64
import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_OF_MODELS = """
    accelerate attnrewrite bitsandbytes causal_conv1d compressed_tensors einops fla flash_attn gptqmodel huggingface_hub
    kernels mamba_ssm numpy peft pydantic pydantic_core safetensors tokenizers torch torchao transformers
    typing_extensions
"""
_STANDARD = """
    _functools _operator _warnings abc builtins collections contextlib copy dataclasses enum functools importlib inspect
    itertools logging math numbers operator re types typing warnings
"""
_LIBRARIES = frozenset(_OF_MODELS.split() + _STANDARD.split())
"""What these compute follows from their arguments. `os`, `time` and `random` are not among them."""
_MODELING = "transformers.models."
_INSTALLED = ("site-packages", "dist-packages")


def is_library(module: str | None) -> bool:
    """By the name of a Python module. A modeling file that has been edited is no library's."""
    name = module or ""
    return _is_as_installed(name) if name.startswith(_MODELING) else name.partition(".")[0] in _LIBRARIES


def is_standard(module: str | None) -> bool:
    return (module or "").partition(".")[0] in sys.stdlib_module_names


def is_library_function(function: FunctionType) -> bool:
    """By where its code was read from, since a wrapper or an edited copy takes the original's names."""
    name, file = function.__globals__.get("__name__"), function.__code__.co_filename
    home = getattr(sys.modules.get(str(name)), "__dict__", None)
    return home is function.__globals__ and file in (home.get("__file__"), f"<frozen {name}>") and is_library(name)


def home_of(kind: type) -> str:
    """The name of its Python module. Cython's metaclass has a descriptor there."""
    return kind.__module__ if isinstance(kind.__module__, str) else ""


def installed_package(value: Any) -> str | None:
    """The package that defines it or its class, if that was installed and is no library."""
    if isinstance(value, FunctionType | ModuleType):
        home = str((value.__globals__ if isinstance(value, FunctionType) else vars(value)).get("__name__"))
    else:
        home = home_of(value if isinstance(value, type) else type(value))
    package = home.partition(".")[0]
    file = str(getattr(sys.modules.get(home), "__dict__", {}).get("__file__"))
    return package if package not in _LIBRARIES and any(folder in file for folder in _INSTALLED) else None


def is_library_class(kind: type) -> bool:
    """Those of its methods that someone has replaced are still the model's own code."""
    return is_library(home_of(kind))


def runs_library_code(function: Any) -> bool:
    """Whether it is a library's, along with whatever it wraps and the helpers that it calls in a modeling file."""
    reached = [function]
    for current in reached:
        if not isinstance(current, FunctionType):
            if not is_library_class(type(current)):
                return False
            continue
        if not is_library_function(current):
            return False
        used = [value for _, value in closure_of(current)]
        if current.__globals__["__name__"].startswith(_MODELING):
            used += [current.__globals__.get(name) for code in codes_in(current.__code__) for name in code.co_names]
        reached += [value for value in used if isinstance(value, FunctionType) and value not in reached]
    return True


def words_in(functions: Iterable[Any]) -> set[str]:
    """Each parameter, name and string in these functions, and in those of transformers that they wrap or name."""
    words: set[str] = set()
    reached = [function for function in functions if isinstance(function, FunctionType)]
    for current in reached:
        used = [value for _, value in closure_of(current)]
        for code in codes_in(current.__code__):
            used += [*code.co_varnames, *code.co_names, *code.co_consts, *map(current.__globals__.get, code.co_names)]
        used += [item for value in used if isinstance(value, tuple | frozenset) for item in value]
        words.update(value for value in used if isinstance(value, str))
        named = (x for x in used if isinstance(x, FunctionType) and str(x.__module__).startswith("transformers."))
        reached += [function for function in dict.fromkeys(named) if function not in reached]
    return words


def closure_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@cache
def _is_as_installed(module: str) -> bool:
    """The installer has recorded a hash of each file. A checkout has none, so nothing says that it is unedited."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return False
    digest = base64.urlsafe_b64encode(hashlib.sha256(Path(file).read_bytes()).digest()).rstrip(b"=").decode()
    return f"sha256={digest}," in _record()


@cache
def _record() -> str:
    try:
        return distribution("transformers").read_text("RECORD") or ""
    except PackageNotFoundError:
        return ""
