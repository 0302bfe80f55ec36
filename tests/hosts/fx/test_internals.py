"""torch's private names: each is there, and one that is not gives a clear error or the fallback."""

import ast
import ctypes
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from grafting import run_compiled

import opgraft
from opgraft.common.extras import Unavailable
from opgraft.hosts.fx import internals

GPU_BUILDS_ONLY = (
    "cuda_clear_blas_workspaces",
    "cuda_end_pool",
    "cuda_get_device",
    "cuda_get_raw_stream",
)
VERSIONS = rf", which torch {re.escape(torch.__version__)} lacks\. Use torch 2\.11 to 2\.14"


def lose(monkeypatch, name):
    """Only we lose it. torch itself still needs most of them."""
    monkeypatch.setitem(internals.table(), name, internals.table()[name] + "_lost")


def printed_by(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", internals.table(), ids=internals.table().get)
def test_this_torch_has_the_name(name, monkeypatch):
    if name in GPU_BUILDS_ONLY and not torch.backends.cuda.is_built():
        pytest.skip("only builds for CUDA or ROCm have it")
    monkeypatch.delitem(internals.MEMBERS, name, raising=False)
    assert getattr(internals, name) is not None


@pytest.mark.parametrize(
    ("owner", "member"),
    [(owner, member) for owner, names in internals.MEMBERS.items() for member in names.split()],
)
def test_this_torch_has_the_member(owner, member, monkeypatch):
    monkeypatch.setitem(internals.MEMBERS, owner, member)
    assert getattr(internals, owner) is not None


def dynamo_graph():
    """Its inputs' sources and tracked fakes are there only while the backend runs."""
    seen = {}

    def backend(graph, inputs):
        tensor = graph.graph.find_nodes(op="placeholder")[-1]
        size = tensor.meta["example_value"].shape[0]
        seen["source"] = internals.source_name_of(tensor.meta["grapharg"])
        seen["fakes"] = len(internals.tracked_fakes_of(size))
        return graph

    torch.compile(lambda x: x.sin(), backend=backend, dynamic=True)(torch.ones(5))
    return seen


def dynamic_size():
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(5),), dynamic_shapes=shapes)
    return program.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]


def flat_inputs():
    program = torch.export.export(torch.nn.Linear(2, 2), (x := torch.ones(2),))
    return internals.flat_inputs_of(program)((x,), {})


def inductors_code():
    codes = []

    def keep(*arguments, **named):
        codes.append(internals.compile_fx_inner(*arguments, **named))
        return codes[-1]

    graph = torch.fx.symbolic_trace(lambda x: (x @ x,))
    with internals.functorch_config.patch(enable_autograd_cache=False):
        internals.compile_fx(graph, [torch.ones(64, 64)], inner_compile=keep)
    return codes[0]


GETTERS = {
    "schema_of": lambda get: get(torch.ops.aten.add_.Tensor).is_mutable,
    "can_decompose": lambda get: get(torch.ops.aten.linear.default)(),
    "version_of": lambda get: get(torch.ones(1).neg_()) == 1,
    "storage_address": lambda get: get(torch.ones(1).untyped_storage()) > 0,
    "expr_of": lambda get: get(dynamic_size()).is_symbol,
    "hint_of": lambda get: get(dynamic_size()) == 5,
    "tracked_fakes_of": lambda _: dynamo_graph()["fakes"] > 0,
    "source_name_of": lambda _: dynamo_graph()["source"] == "L['x']",
    "is_erased": lambda get: get(torch.fx.Graph().placeholder("x")) is False,
    "flat_inputs_of": lambda _: len(flat_inputs()) == 3,
    "callable_of": lambda get: get(inductors_code())([torch.ones(64, 64)])[0][0, 0] == 64,
}


@pytest.mark.parametrize(
    "name",
    sorted(
        {*GETTERS, *(n for n, v in vars(internals).items() if getattr(v, "__name__", "") == "get")}
    ),
)
def test_this_torch_has_the_attribute(name):
    assert GETTERS[name](getattr(internals, name))


@pytest.mark.parametrize("namespace", [*internals.COLLECTIVES, "streams"])
def test_this_torch_has_ops_in_the_namespace(namespace):
    if namespace != "streams":
        pytest.importorskip("torch.distributed.tensor")
        pytest.importorskip("torch.distributed._symmetric_memory")
    assert any(op.startswith(f"{namespace}::") for op in torch._C._dispatch_get_all_op_names())


def test_this_torch_has_parallel_for():
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    assert internals.parallel_for_address() == ctypes.cast(function, ctypes.c_void_p).value


def test_the_profilers_flag_follows_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert internals.profiler._is_profiler_enabled
    assert not internals.profiler._is_profiler_enabled


def test_auto_functionalized_takes_our_keywords():
    tensors = [torch.ones(2), torch.ones(3)]
    schema = "double(Tensor(a!)[] written) -> ()"
    with torch.library._scoped_library("test_internals", "DEF") as library:
        library.impl(library.define(schema), lambda ts: torch._foreach_mul_(ts, 2) and None, "CPU")
        op, named = (
            torch.ops.test_internals.double.default,
            internals.mutated_list("written", tensors),
        )
        _, *doubled = internals.auto_functionalized_v2(op, **named)
    assert [tensor.sum() for tensor in doubled] == [4, 6]


def test_a_lost_name_is_named(monkeypatch):
    monkeypatch.delattr("torch._guards.detect_fake_mode")
    with pytest.raises(Unavailable, match=r"needs torch\._guards\.detect_fake_mode" + VERSIONS):
        from opgraft.hosts.fx.internals import detect_fake_mode  # noqa: F401


def test_a_lost_module_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor.fx_utils", None)
    with pytest.raises(Unavailable, match=r"_inductor\.fx_utils\.get_node_storage" + VERSIONS):
        internals.resolve("get_node_storage")


def test_a_lost_setting_is_named(monkeypatch):
    monkeypatch.setitem(internals.MEMBERS, "inductor_config", "triton.lost")
    with pytest.raises(Unavailable, match=r"torch\._inductor\.config\.triton\.lost" + VERSIONS):
        internals.resolve("inductor_config")


def test_a_lost_attribute_is_named():
    with pytest.raises(Unavailable, match=r"SimpleNamespace\.hint" + VERSIONS):
        internals.hint_of(SimpleNamespace(node=SimpleNamespace()))


def test_a_compiled_model_never_passes_for_its_original(monkeypatch):
    compiled = torch.compile(layer := torch.nn.ReLU())
    assert internals.uncompiled(compiled) is internals.uncompiled(layer) is layer
    monkeypatch.setattr("torch._dynamo.eval_frame.OptimizedModule", type("Renamed", (), {}))
    with pytest.raises(Unavailable, match=r"OptimizedModule\._orig_mod" + VERSIONS):
        internals.uncompiled(compiled)


def test_explain_raises_the_error_itself(monkeypatch):
    lose(monkeypatch, "reorder_for_locality")
    with pytest.raises(Unavailable, match="reorder_for_locality_lost" + VERSIONS):
        opgraft.explain(torch.nn.Linear(8, 8), torch.ones(2, 8))


def test_a_name_that_a_pass_misses_leaves_the_graph_to_inductor(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    lose(monkeypatch, "ExternKernelAllocLine")
    layer, x, cause = torch.nn.Linear(40, 24), torch.randn(3, 40), "AllocLine_lost" + VERSIONS
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=cause):
        run_compiled(layer, x, strict=True)
    with pytest.warns(UserWarning, match=f"left to Inductor.*Unavailable: .*{cause}"):
        result, report = run_compiled(layer, x, strict=False)
    assert not report.fused and re.search(cause, report.notes[0])
    torch.testing.assert_close(result, layer(x))


WITH_A_LOST_NAME = """
import sys, warnings, torch, opgraft
from opgraft.hosts.fx import internals

internals.table()[sys.argv[1]] += "_lost"
layer, x = torch.nn.Linear(40, 24).requires_grad_(False), torch.randn(3, 40)
try:
    torch.compile(layer, backend="opgraft", options={"strict": True})(x)
except torch._dynamo.exc.BackendCompilerFailed as error:
    print("raised", repr(error.inner_exception))
torch.compiler.reset()
with warnings.catch_warnings(record=True) as caught:
    torch.testing.assert_close(torch.compile(layer, backend="opgraft")(x), layer(x))
print("warned", *(w.message for w in caught if "opgraft" in str(w.message)))
print("noted", *opgraft.reports()[-1].notes)
"""


@pytest.mark.parametrize("name", ["CustomGraphPass", "TracingContext"])
def test_a_name_that_an_import_misses_leaves_the_graph_to_inductor(name):
    lines = printed_by(WITH_A_LOST_NAME, name).splitlines()
    assert [line.split()[0] for line in lines] == ["raised", "warned", "noted"]
    assert all(re.search(f"Unavailable.*{name}_lost{VERSIONS}", line) for line in lines)


def test_the_table_imports_no_torch_and_the_ops_no_inductor():
    script = """
import sys, opgraft.hosts.fx.internals
print("torch" in sys.modules)
import opgraft.runtime.launch, opgraft.runtime.torch_ops
print("torch._inductor.compile_fx" in sys.modules)"""
    assert printed_by(script).split() == ["False", "False"]


PRIVATE_PATH = re.compile(r"functorch(\.\w+)*|torch(\.\w+)*\._[^\W_][\w.]*")
NAMED_TUPLES = ("_asdict", "_replace")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLES


def private_names(source):
    """Private attributes count only in a module that uses torch, and on others than `self`."""
    nodes, paths, attributes = list(ast.walk(ast.parse(source))), [], []
    for node in nodes:
        match node:
            case ast.Import():
                paths += [alias.name for alias in node.names]
            case ast.ImportFrom():
                paths += [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Constant(value=str(text)) if PRIVATE_PATH.fullmatch(text):
                paths.append(text)
            case ast.Attribute(ast.Attribute(attr="node"), attr="expr" | "hint" | "shape_env"):
                attributes.append(f"node.{node.attr}")
            case ast.Attribute() if is_private(node.attr) and ast.unparse(node.value) != "self":
                attributes.append(node.attr)
            case ast.Call(func=ast.Name("getattr" | "hasattr"), args=[_, ast.Constant(name), *_]):
                attributes += filter(is_private, [name])
    uses_torch = any(path.startswith(("torch", "opgraft.hosts.fx")) for path in paths)
    return [*filter(PRIVATE_PATH.fullmatch, paths), *(attributes if uses_torch else ())]


@pytest.mark.parametrize(
    "line",
    [
        "import torch._inductor.config",
        "from torch.utils import _pytree",
        "from functorch.compile import make_boxed_func",
        "sys.modules.get('torch._inductor.cudagraph_trees')",
        "op._schema",
        "size.node.expr",
        "getattr(model, '_orig_mod', model)",
    ],
)
def test_the_search_finds_each_kind_of_use(line):
    assert len(private_names(f"import torch\n{line}")) == 1


def test_no_other_module_uses_a_private_name():
    package = Path(opgraft.__file__).parent
    others = set(package.rglob("*.py")) - {Path(internals.__file__)}
    found = {str(file.relative_to(package)): private_names(file.read_text()) for file in others}
    # One of `MEMBERS`, read on the hottest path, where any indirection shows.
    hot_files = ("integrations/torch_compile/direct_calls.py", "runtime/replay.py")
    hot = {file: ["_is_profiler_enabled"] for file in hot_files}
    del found["integrations/transformers/stock.py"]  # Those are transformers'.
    assert {file: names for file, names in found.items() if names} == hot
