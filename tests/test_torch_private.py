"""The private parts of torch that we use: that each is still as we expect, and that only one file names them."""

import ast
import inspect
import math
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import pytest
import sympy
import torch
from torch import fx, nn
from torch.utils.hooks import RemovableHandle

from attnrewrite.support import torch_private as private
from tests.sources import PACKAGE, imported, parsed

THE_FILE = "attnrewrite/support/torch_private.py"
PROBES = []


def probe(api, purpose, covers):
    """`covers` holds the names in support/torch_private.py that the function tries."""

    def add(function):
        PROBES.append((function, api, purpose, covers.split()))

    return add


def takes(path, *args):
    """For what is too slow to run here. The tests of `fuse` run it."""
    module, _, name = path.partition(":")
    function = import_module(module)
    for part in name.split("."):
        function = getattr(function, part)
    assert list(inspect.signature(function).parameters)[: len(args)] == list(args)
    inspect.signature(function).bind(*args)


@probe(
    "torch.utils._pytree",
    "find and replace the tensors in nested arguments",
    "TreeSpec tree_flatten tree_leaves tree_map_only tree_unflatten",
)
def _():
    tree = {"a": [1, "x"], "b": (2,)}
    leaves, structure = private.tree_flatten(tree)
    assert leaves == private.tree_leaves(tree) == [1, "x", 2] and isinstance(structure, private.TreeSpec)
    assert private.tree_unflatten([-1, "x", -2], structure) == private.tree_map_only(int, lambda x: -x, tree)


@probe("torch.utils._python_dispatch.TorchDispatchMode", "undo a trial run's writes to weights", "TorchDispatchMode")
def _():
    seen = []

    class Watching(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Watching():
        torch.ones(1).add_(1)
    assert torch.ops.aten.add_.Tensor in seen
    assert not Watching.ignore_compile_internals() and not Watching.supports_higher_order_operators


@probe(
    "Tensor._make_wrapper_subclass and torch._C._disabled_torch_function_impl",
    "trace mask and score functions",
    "without_values NO_TORCH_FUNCTION",
)
def _():
    class Blank(torch.Tensor):
        __torch_function__ = private.NO_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(lambda *_: torch.tensor(7))

    blank = private.without_values(Blank, torch.int64)
    assert (type(blank), blank.shape, blank.dtype) == (Blank, (), torch.int64)
    assert type(blank + 1) is torch.Tensor and blank + 1 == 7


@probe("OpOverload._schema and _overloadname", "name an op's operands, and find its writes", "schema_of overload_name")
def _():
    schema = private.schema_of(torch.ops.aten.add_.Tensor)
    described = [(x.name, x.is_write, x.kwarg_only, x.default_value) for x in schema.arguments]
    assert described == [("self", True, False, None), ("other", False, False, None), ("alpha", False, True, 1)]
    assert schema.is_mutable and len(schema.returns) == 1
    assert private.overload_name(torch.ops.aten.add_.Tensor) == "Tensor"


@probe("aten._assert_async.msg", "leave a guess about a Python branch in the trace", "ASSERT")
def _():
    private.ASSERT(torch.tensor(True), "a message")
    with pytest.raises(RuntimeError, match="a message"):
        private.ASSERT(torch.tensor(False), "a message")


@probe("aten._scaled_dot_product_flash_attention_for_cpu", "merge tiles by their log-sum-exp", "cpu_flash_attention")
def _():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    bias = torch.randn(4, 4)
    scores = q @ k.mT * 0.5 + bias
    result = private.cpu_flash_attention()(q, k, v, 0.0, False, attn_mask=bias, scale=0.5)
    torch.testing.assert_close(result, (scores.softmax(-1) @ v, scores.logsumexp(-1)))


@probe("mkldnn._linear_pointwise", "offer oneDNN as a route for projections on a CPU", "onednn_linear")
def _():
    x, weight = torch.randn(2, 4, 4)
    if torch.backends.mkldnn.is_available():
        torch.testing.assert_close(private.onednn_linear(x, weight, x[0]), x @ weight.T + x[0])


@probe(
    "a module's _parameters, _buffers, _modules and hook tables, and RemovableHandle.next_id",
    "notice that the model has changed",
    "TENSOR_TABLES MEMBER_TABLES HOOK_TABLES global_hooks adopt_members",
)
def _():
    module = nn.BatchNorm1d(1)
    module.child = nn.Identity()
    first_id = RemovableHandle.next_id
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    assert RemovableHandle.next_id == first_id + 2
    assert all(vars(module)[name] for name in (*private.MEMBER_TABLES, *private.HOOK_TABLES))
    assert {"weight", "running_mean"} <= {key for name in private.TENSOR_TABLES for key in vars(module)[name]}
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    private.adopt_members(other := nn.Module(), module)
    assert other.state_dict().keys() == module.state_dict().keys()
    registry = nn.modules.module

    with registry.register_module_forward_hook(print), registry.register_module_forward_pre_hook(print):
        assert all(print in private.global_hooks(name).values() for name in private.HOOK_TABLES)


@probe(
    "Tensor._version and torch._C._dynamo.guards.dict_version",
    "notice that the model has changed",
    "write_count dict_version",
)
def _():
    tensor = torch.ones(1)
    table = {"a": 1}
    count = private.write_count(tensor)
    version = private.dict_version(table)
    assert private.dict_version(table) == version
    table["a"] = 2
    assert private.write_count(tensor.add_(1)) > count and private.dict_version(table) != version


def traced_length(forward):
    module = type("Traced", (nn.Module,), {"forward": lambda _, x: forward(x)})()
    shapes = [{0: torch.export.Dim.AUTO}]
    exported = torch.export.export(module, (torch.ones(20),), dynamic_shapes=shapes, strict=False)
    return exported.graph.find_nodes(op="placeholder")[0].meta["val"]


@probe(
    "SymInt.node and ShapeEnv.guards",
    "prove for which lengths a trace holds",
    "formula_of symbol_of traced_value shape_guards",
)
def _():
    fake = traced_length(lambda x: x + 1 if x.shape[0] < 99 else x)
    length = fake.shape[0]
    symbol = private.symbol_of(length)
    assert private.traced_value(length) == 20 and private.formula_of(2 * length) == 2 * symbol
    assert private.shape_guards(fake) == private.shape_guards(length)
    assert Path(dict(private.shape_guards(length))[sympy.Lt(symbol, 99)].filename).name == Path(__file__).name


@probe(
    "torch._sym_log2 and torch._export.verifier.Verifier._check_graph_module",
    "trace a model that takes the logarithm of the length",
    "symbolic_log2 without_export_verifier",
)
def _():
    with private.without_export_verifier():
        length = traced_length(lambda x: x * private.symbolic_log2(x.shape[0])).shape[0]
    assert private.formula_of(length).is_Symbol
    assert private.traced_value(private.symbolic_log2(length)) == pytest.approx(math.log2(20))


@probe("torch.fx.experimental._config.backed_size_oblivious", "export one graph for any batch", "sizes_may_be_one")
def _():
    with private.sizes_may_be_one():
        assert import_module("torch.fx.experimental._config").backed_size_oblivious


@probe("torch.fx.experimental.proxy_tensor.make_fx", "trace a region, or a policy", "trace_to_aten trace_for_any_sizes")
def _():
    assert private.trace_for_any_sizes(lambda x: x.view(x.shape[0], 1), [torch.ones(2)])(torch.ones(3)).shape == (3, 1)

    graph = private.trace_to_aten(lambda x: x.sin(), [torch.ones(2)]).graph
    assert graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    x, y = private.fake_examples([torch.ones(1, 4, 1), torch.ones(1, 1, 5)], [(1, 2)])
    private.trace_to_aten(torch.ops.aten.matmul.default, [x, y])
    assert private.meet_assumptions(private.assumptions_about([y.shape[2]]), [9])


@probe(
    "FakeTensorMode and ShapeEnv",
    "compile a region once for all lengths",
    "fake_examples assumptions_about meet_assumptions",
)
def _():
    x, y, z = private.fake_examples([torch.ones(5, 3), torch.ones(5), torch.ones(1)], [(0, 0), (1, 0), (2, 0)])
    assert type(x.shape[1]) is int and x.shape[0] < 100
    accepts = partial(private.meet_assumptions, private.assumptions_about([x.shape[0], y.shape[0], z.shape[0]]))
    assert accepts([99, 7, 1]) and not any(map(accepts, ([100, 7, 1], [5, 1, 1], [5, 5, 2])))


@probe(
    "the frame of torch._dynamo's compile_wrapper, and the marks that it leaves",
    "find the model under torch.compile",
    "running_compiled_call uncompiled CALLS_OF_A_MODULE COMPILED_IN_PLACE",
)
def _():
    seen, x = [], torch.ones(5)

    def backend(graph, inputs):
        return lambda *values: seen.append(private.running_compiled_call()) or graph(*values)

    modules = [nn.Linear(5, 2) for _ in range(2)]
    modules += [type("Own", (nn.Module,), {"forward": lambda self, input: 2 * input})() for _ in range(2)]
    torch.compile(modules[0], backend=backend)(input=x)
    modules[1].forward = torch.compile(modules[1].forward, backend=backend)
    modules[1](input=x)
    torch.compile(modules[2], backend=backend)(input=x)
    modules[3].compile(backend=backend)
    modules[3](input=x)
    for module, call in zip(modules, seen, strict=True):
        assert call.function.__self__ is module and call.function.__name__ in private.CALLS_OF_A_MODULE
        assert call.kwargs["input"] is x and set(call.modules) <= {module}
    for at, name in zip((3, 1), private.COMPILED_IN_PLACE, strict=True):
        assert private.uncompiled(vars(modules[at])[name]) == seen[at].function


@probe("Module._non_persistent_buffers_set", "hash what a checkpoint holds", "saved_buffers")
def _():
    module = nn.BatchNorm1d(2, affine=False)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert len(private.saved_buffers(module)) == len(module.state_dict()) == 3


@probe(
    "torch._inductor's compile_fx, AsyncCompile and valid_vec_isa_list",
    "write a region's kernels without Dynamo's guards",
    "inductor_compile run_generated generating_cpp LoadKernels _known_vectors",
)
def _():
    takes("torch._inductor.compile_fx:compile_fx", "model_", "example_inputs_", "inner_compile", "config_patches")
    takes("torch._inductor.async_compile:AsyncCompile.cpp_pybinding", "self", "argtypes", "source_code")
    takes("torch._inductor.cpu_vec_isa:valid_vec_isa_list")


@probe("torch.ops.aten._to_copy", "keep copies from the host out of a CUDA graph", "COPIES")
def _():
    class Noting(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    seen, x = [], torch.ones(2)
    with Noting():
        x.copy_(x).to("meta")
    assert tuple(seen) == private.COPIES


@probe("torch.Tag", "notice an op that reads values on the host", "READS_VALUES")
def _():
    aten = torch.ops.aten
    asked = aten.nonzero.default, aten.equal.default, aten.add.Tensor
    assert [not private.READS_VALUES.isdisjoint(op.tags) for op in asked] == [True, True, False]


@probe("torch._inductor.cpp_builder", "build C++ with Inductor's flags", "CPP_PREFIX cpp_command")
def _():
    assert private.CPP_PREFIX.is_file()
    for precompiling in (False, True):
        words = private.cpp_command(precompiling)
        assert "SOURCE" in words and words[words.index("-o") + 1] == "RESULT" and ("-shared" in words) != precompiling


@pytest.mark.parametrize(("function", "api", "purpose", "covers"), PROBES, ids=[found[3][0] for found in PROBES])
def test_torch_still_has(function, api, purpose, covers):
    try:
        function()
    except Exception as error:
        raise AssertionError(
            f"{api} has moved or changed in torch {torch.__version__}. We use it to {purpose}. "
            f"Mend {', '.join(covers)} in {THE_FILE}."
        ) from error


def test_everything_in_the_file_has_a_probe():
    offered = set()
    for node in parsed(*PACKAGE)[THE_FILE].body:
        if isinstance(node, ast.FunctionDef):
            offered.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            offered.add(ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target))
        elif isinstance(node, ast.ImportFrom):
            offered |= {alias.name for alias in node.names if alias.asname == alias.name}
    assert offered - {"_Subclass", "TRACING"} == {name for *_, covers in PROBES for name in covers}


def is_private(name):
    return name == "experimental" or (name.startswith("_") and not name.endswith("__"))


@cache
def private_members():
    """Source does not say what type an object has, so an attribute is known by its name."""
    graph = fx.Graph()
    owners = (torch.Tensor, nn.Module(), torch.ops.aten.add.Tensor, graph, graph.placeholder("x"))
    return {"shape_env", "fake_mode", "_expr", *(name for owner in owners for name in dir(owner) if is_private(name))}


def private_uses(tree):
    for line, name in imported(tree):
        if name.startswith("torch.") and any(map(is_private, name.split("."))):
            yield line, name
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and node.value in private_members():
            yield node.lineno, node.value
        elif isinstance(node, ast.Attribute):
            root = ast.unparse(node.value).split(".")[0]
            of_torch = root in ("torch", "aten", "nn", "fx") and is_private(node.attr)
            if of_torch or (node.attr in private_members() and ast.unparse(node.value) != "self"):
                yield node.lineno, ast.unparse(node)


@pytest.mark.parametrize(
    "code",
    [
        "def f():\n from torch.utils import _pytree",
        "import torch.fx.experimental.proxy_tensor",
        "torch._dynamo.reset()",
        "aten._to_copy.default",
        "node.target._schema",
        "getattr(x, '_version')",
    ],
)
def test_the_search_finds(code):
    assert list(private_uses(ast.parse(code)))


def test_no_other_file_uses_a_private_part_of_torch():
    others = {path: tree for path, tree in parsed(*PACKAGE).items() if path != THE_FILE}
    uses = [f"{path}:{line} {name}" for path, tree in others.items() for line, name in private_uses(tree)]
    assert not uses, f"move these to {THE_FILE}, and add a probe here: {uses}"
