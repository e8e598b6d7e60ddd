"""Everything of torch's that we use and that torch does not promise to keep. No other file names any of it.

tests/test_torch_private.py says what each is for, and fails when one moves or changes. The compilers take seconds to
import, so they are imported where they are used. So are names that only one feature needs, which then fails alone.
"""

import ast
import inspect
import shlex
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from traceback import walk_stack
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
from torch import Tensor, fx
from torch._C._dynamo.guards import dict_version as dict_version
from torch.nn.modules import module as _modules
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import TreeSpec as TreeSpec
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

_Subclass = TypeVar("_Subclass", bound=Tensor)

# Ops.

ASSERT: Any = torch.ops.aten._assert_async.msg
"""Raises with a message unless a tensor is true. A trace keeps it."""

COPIES: Any = torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default
"""The ops through which a dispatch mode sees a tensor move between devices."""

READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
"""The tags of the ops that must read a tensor's values on the host."""

TRACING = threading.RLock()
"""torch.export and torch.compile set process-wide flags while they trace, so only one thread may trace at a time."""


def schema_of(op: Any) -> Any:
    """An op's signature, or None for what is not a torch op."""
    return getattr(op, "_schema", None)


def overload_name(op: Any) -> str:
    """`Tensor` for aten.add.Tensor."""
    return str(op._overloadname)


def cpu_flash_attention() -> Any:
    """Unlike scaled_dot_product_attention, this op also gives the log-sum-exp."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = bias if bias is None else bias.contiguous()  # torch 2.13 ignores its stride.
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


# Modules and tensors.

TENSOR_TABLES = ("_parameters", "_buffers")
MEMBER_TABLES = ("_modules", *TENSOR_TABLES)
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
"""The names of the dicts in which a module keeps each kind of thing."""

write_count = attrgetter("_version")
"""How often a tensor has been written in place. Not a Python function, since each decode step calls it many times."""

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it leaves every op to `__torch_dispatch__`."""


def without_values(kind: type[_Subclass], dtype: torch.dtype) -> _Subclass:
    """An instance of a tensor subclass that has no axes and no memory."""
    return Tensor._make_wrapper_subclass(kind, (), dtype=dtype, device=torch.device("cpu"))


def saved_buffers(model: torch.nn.Module) -> list[Tensor]:
    """Those that a checkpoint holds. `state_dict` would run hooks, and pack quantised weights anew."""
    named = ((module, *pair) for module in model.modules() for pair in module.named_buffers(recurse=False))
    return [buffer for module, name, buffer in named if name not in module._non_persistent_buffers_set]


def adopt_members(module: torch.nn.Module, other: torch.nn.Module) -> None:
    """Give `module` the children, parameters and buffers of `other`, even where its class has such an attribute."""
    for table in (*MEMBER_TABLES, "_non_persistent_buffers_set"):
        vars(module)[table].update(vars(other)[table])


def global_hooks(table: str) -> dict[int, Any]:
    """The hooks of one of `HOOK_TABLES` that run for every module."""
    hooks: dict[int, Any] = getattr(_modules, f"_global{table}")
    return hooks


# Tracing.


def symbolic_log2(x: Any) -> Any:
    return torch._sym_log2(torch.sym_float(x))  # type: ignore[attr-defined]


def formula_of(number: Any) -> Any:
    """A symbolic number as a sympy expression."""
    return number.node.expr


def symbol_of(number: Any) -> Any:
    """As `formula_of`, before torch has substituted what it has learnt."""
    return number.node._expr


def traced_value(number: Any) -> Any:
    """What a symbolic number was for the example input."""
    return number.node.hint


def shape_guards(traced: Any) -> list[tuple[Any, Any]]:
    """What the trace of a symbolic number or fake tensor assumed: each a formula, and a frame or torch's own words."""
    shapes = (traced.node if isinstance(traced, torch.SymInt) else traced.fake_mode).shape_env
    return [(guard.expr, guard.sloc.framework_loc) for guard in shapes.guards]


def without_export_verifier() -> AbstractContextManager[Any]:
    """Lets torch.export return a graph with operators that its file format lacks."""
    from torch._export.verifier import Verifier

    return mock.patch.object(Verifier, "_check_graph_module", lambda *_: None)


def sizes_may_be_one() -> AbstractContextManager[Any]:
    """Stops torch.export from assuming that no dynamic axis has size 1."""
    from torch.fx.experimental import _config

    patch: AbstractContextManager[Any] = _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    return patch


def trace_to_aten(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    with enable_python_dispatcher():  # Without it, the matmul of torch 2.11 fixes a size that is a symbol.
        return make_fx(function, tracing_mode="fake")(*examples)


def trace_for_any_sizes(function: Callable[..., Any], examples: Sequence[Tensor]) -> fx.GraphModule:
    """Each size but 1 is a symbol, and the tensors that the function reads become attributes."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*examples)


# Dynamo and Inductor.


def uncompiled(function: Any) -> Any:
    """What `torch.compile` was given, if it made this function."""
    while hasattr(function, "_torchdynamo_orig_callable"):
        function = function._torchdynamo_orig_callable
    if getattr(function, "__globals__", {}).get("__name__") == "torch._dynamo.external_utils":
        return inspect.getclosurevars(function).nonlocals["fn"]
    return function


class CompiledCall(NamedTuple):
    function: Any
    """What `torch.compile` was given. For a module, its way of calling `forward`."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modules: list[torch.nn.Module]
    """Those whose methods lie between that call and the running graph."""


def running_compiled_call() -> CompiledCall:
    """From inside a graph that a torch.compile backend made."""
    frames = (frame for frame, _ in walk_stack(None))
    modules = []
    while (frame := next(frames)).f_code.co_name != "compile_wrapper":
        modules += [owner for owner in [frame.f_locals.get("self")] if isinstance(owner, torch.nn.Module)]
    function, args, kwargs = (frame.f_locals[name] for name in ("fn", "args", "kwargs"))
    function = uncompiled(function)
    return CompiledCall(function.__call__ if isinstance(function, torch.nn.Module) else function, args, kwargs, modules)


CALLS_OF_A_MODULE = ("forward", "_call_impl", "_wrapped_call_impl")
COMPILED_IN_PLACE = ("_compiled_call_impl", "forward")
"""The attributes in which a module may hold what `torch.compile` made of it."""


def fake_examples(tensors: Sequence[Tensor], dynamic: Sequence[tuple[int, int]]) -> list[Tensor]:
    """Tensors to trace with. Each (place, axis) in `dynamic` has a symbol for its size, unless that is 0 or 1."""
    from torch._dynamo.source import LocalSource
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    mode, fakes = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False)), list[Tensor]()
    for place, tensor in enumerate(tensors):
        kinds = [DimDynamic.DYNAMIC if (place, axis) in dynamic else DimDynamic.STATIC for axis in range(tensor.dim())]
        context: Any = StatelessSymbolicContext(kinds)
        fakes.append(mode.from_tensor(tensor, source=LocalSource(f"input_{place}"), symbolic_context=context))
    return fakes


def assumptions_about(sizes: Sequence[Any]) -> str:
    """All that has been assumed of these sizes, some of which are symbols, as text for `meet_assumptions`."""
    shapes = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if shapes is None:
        return f"[*L.values()] == {list(map(int, sizes))}"
    return shapes.produce_guards_expression(sizes, ignore_static=False) or "True"


def meet_assumptions(assumptions: str, sizes: Sequence[int]) -> bool:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return bool(ShapeEnv().evaluate_guards_expression(assumptions, sizes))


def inductor_compile(
    graph: fx.GraphModule, examples: list[Any], options: dict[str, Any]
) -> tuple[Callable[..., Any], str | None]:
    """The compiled graph. Also its Python source, if the function `call` there needs nothing around it."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def signature(module: fx.GraphModule) -> tuple[int, int]:
        return len(module.graph.find_nodes(op="placeholder")), len(tree_leaves(module.graph.output_node().args))

    def keep_source(inner: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        is_whole, code = signature(inner) == expected, compile_fx_inner(inner, *args, **kwargs)
        sources.append(code.source_code if is_whole and not code.constants else None)  # type: ignore[attr-defined]
        return code

    expected, sources = signature(graph), list[str | None]()
    with config.patch(enable_autograd_cache=False):  # type: ignore[attr-defined]
        compiled: Any = compile_fx(graph, examples, keep_source, options)
    return compiled, sources[0] if len(sources) == 1 else None


LoadKernels = Callable[[Sequence[str]], Sequence[Callable[..., None]]]
"""From sources that each define `kernel`, to those functions."""


def run_generated(source: str, load_kernels: LoadKernels) -> Callable[[list[Any]], Any]:
    """The function `call` of Inductor's source for a CPU."""
    tree = ast.parse(source)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - {"AsyncCompile"}
    # It imports much of Inductor, which takes a second, and mostly uses none of it.
    tree.body = [
        statement
        for statement in tree.body
        if not isinstance(statement, ast.ImportFrom) or any((x.asname or x.name) in used for x in statement.names)
    ]
    compiler = SimpleNamespace(cpp_pybinding=_Unbuilt, wait=lambda _: None)
    names: dict[str, Any] = {"__name__": "region", "AsyncCompile": lambda: compiler}
    exec(compile(tree, "<region>", "exec"), names)
    if unbuilt := {name: value for name, value in names.items() if isinstance(value, _Unbuilt)}:
        kernels = load_kernels([value.source for value in unbuilt.values()])
        names |= {name: value.bound(kernel) for (name, value), kernel in zip(unbuilt.items(), kernels, strict=True)}
    call: Callable[[list[Any]], Any] = names["call"]
    return call


class _Unbuilt(NamedTuple):
    types: Sequence[str]
    source: str

    def bound(self, kernel: Callable[..., None]) -> Callable[..., None]:
        """Inductor's own bindings would take an integer for a float."""
        floats = [kind.removeprefix("const ") in ("float", "double") for kind in self.types]
        if not any(floats):
            return kernel
        return lambda *given: kernel(*(float(x) if is_float else x for x, is_float in zip(given, floats, strict=True)))


@contextmanager
def generating_cpp(load_kernels: LoadKernels) -> Iterator[None]:
    """Has Inductor write its kernels without building them. One that is called all the same is loaded then."""
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    def when_called(_: Any, types: Sequence[str], source: str) -> Callable[..., None]:
        load = cache(lambda: _Unbuilt(types, source).bound(load_kernels([source])[0]))
        return lambda *given: load()(*given)

    # Its own cache takes a second to describe the machine, and we keep the source ourselves.
    settings = config.patch(fx_graph_cache=False, compile_threads=1)
    with _known_vectors(), settings, mock.patch.object(AsyncCompile, "cpp_pybinding", when_called):
        yield


def _known_vectors() -> AbstractContextManager[Any]:
    """Inductor would build a test program for each instruction set, where torch knows which one the processor has."""
    from torch._inductor import cpu_vec_isa

    kinds = {"AVX2": cpu_vec_isa.VecAVX2, "AVX512": cpu_vec_isa.VecAVX512}
    if not (kind := kinds.get(torch.backends.cpu.get_cpu_capability())):
        return nullcontext()
    known = type(kind.__name__, (kind,), {"__bool__": lambda _: True})()
    return mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", lambda: [known])


CPP_PREFIX = Path(torch.__file__).parent / "include/torch/csrc/inductor/cpp_prefix.h"
"""The header that Inductor's kernels include."""


def cpp_command(precompiling: bool) -> list[str]:
    """How Inductor would build a library, or a precompiled header. The words SOURCE and RESULT stand for the files."""
    from torch._inductor.cpp_builder import CppBuilder, CppTorchOptions
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    with _known_vectors(), warnings.catch_warnings(action="ignore"):  # It misses Python.h, which no kernel includes.
        options = CppTorchOptions(vec_isa=pick_vec_isa(), precompiling=precompiling, warning_all=False)
        words = shlex.split(CppBuilder("RESULT", "SOURCE", options).get_command_line())
    return ["RESULT" if before == "-o" else word for before, word in pairwise(["", *words])]
