"""Every private name of torch that we use. One that this torch lacks raises `Unavailable`.

The block under `TYPE_CHECKING` is the table: mypy takes the types from it, and `__getattr__`
imports each name when it is asked for. So this module imports no torch, and hot paths bind once.
"""
# ruff: noqa: F401, I001
# mypy: implicit-reexport

from __future__ import annotations

import ast
import contextlib
import ctypes
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from opgraft.common.extras import Unavailable

if TYPE_CHECKING:
    import torch
    import torch._dynamo.config as dynamo_config
    import torch._export.serde.serialize as export_serde
    import torch._functorch.config as functorch_config
    import torch._inductor.codegen.custom_extern_kernel_codegen as extern_codegen
    import torch._inductor.config as inductor_config
    import torch._inductor.fx_passes.joint_graph as joint_graph
    import torch.compiler as compiler
    from functorch.compile import make_boxed_func
    from torch._C._dynamo.eval_frame import reset_code
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.convert_frame import compile_lock, input_codes
    from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
    from torch._dynamo.exc import BackendCompilerFailed, RestartAnalysis, SkipFrame
    from torch._dynamo.guards import GuardBuilder, GuardManagerWrapper
    from torch._dynamo.source import GlobalStateSource, LocalSource
    from torch._dynamo.utils import counters
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput
    from torch._guards import TracingContext, detect_fake_mode, tracing
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
    from torch._inductor import list_mode_options
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.exc import CppCompileError
    from torch._inductor.fx_passes.control_dependencies import control_deps
    from torch._inductor.fx_passes.post_grad import reorder_for_locality, view_to_reshape
    from torch._inductor.fx_utils import get_node_storage
    from torch._inductor.graph import GraphLowering
    from torch._inductor.ir import FallbackKernel, MultiOutput
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, PatternMatcherPass
    from torch._inductor.pattern_matcher import is_mutation_op, stable_topological_sort
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
    from torch._inductor.runtime.triton_compat import HAS_TRITON, triton_key
    from torch._inductor.select_algorithm import extern_kernels
    from torch._inductor.virtualized import V
    from torch._ops import HigherOrderOperator, OpOverload
    from torch._prims_common import is_non_overlapping_and_dense_or_false
    from torch._subclasses.fake_tensor import DataDependentOutputException
    from torch._subclasses.fake_tensor import (
        DynamicOutputShapeException,
        in_kernel_invocation_manager,
    )
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
    from torch.autograd import profiler
    from torch.fx.experimental.symbolic_shapes import StatelessSymbolicContext
    from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
    from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    after_autograd_keyset = torch._C._after_autograd_keyset
    # These four only in builds for CUDA or ROCm.
    cuda_clear_blas_workspaces = torch._C._cuda_clearCublasWorkspaces
    cuda_end_pool = torch._C._cuda_endAllocateToPool
    cuda_get_device = torch._C._cuda_getDevice
    cuda_get_raw_stream = torch._C._cuda_getCurrentRawStream
    dispatch_modes = torch._C._len_torch_dispatch_stack
    empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
    extension_file = torch._C.__file__
    global_forward_hooks = torch.nn.modules.module._global_forward_hooks
    global_forward_pre_hooks = torch.nn.modules.module._global_forward_pre_hooks
    RecordFunctionFast = torch._C._profiler._RecordFunctionFast
    foreach_copy_ = torch._foreach_copy_
    cond = torch.ops.higher_order.cond
    assert_tensor_metadata = torch.ops.aten._assert_tensor_metadata.default
    foreach_add = torch.ops.aten._foreach_add.Scalar
    safe_softmax = torch.ops.aten._safe_softmax.default
    sdpa_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    sdpa_cudnn = torch.ops.aten._scaled_dot_product_cudnn_attention
    sdpa_efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    sdpa_flash = torch.ops.aten._scaled_dot_product_flash_attention
    sdpa_math = torch.ops.aten._scaled_dot_product_attention_math
    to_copy = torch.ops.aten._to_copy
    unsafe_view = torch.ops.aten._unsafe_view

MEMBERS = {
    "compiler": "_is_compiling_flag",
    "dynamo_config": "recompile_limit accumulated_recompile_limit",
    "functorch_config": "enable_autograd_cache fake_tensor_allow_unsafe_data_ptr_access",
    "inductor_config": "cpp_wrapper fallback_random freezing fx_graph_cache pattern_matcher "
    "post_grad_custom_pre_pass reorder_for_locality shape_padding triton.cudagraphs "
    "triton.force_cudagraphs_warmup use_post_grad_passes",
    "extern_codegen": "CUSTOM_EXTERN_KERNEL_CODEGEN CustomCodegen",
    "input_codes": "add",
    "joint_graph": "patterns",
    "profiler": "_is_profiler_enabled",
    "BackendCompilerFailed": "inner_exception",
    "FallbackKernel": "constant_args inputs outputs python_kernel_name",
    "GlobalStateSource": "make_guard",
    "GraphLowering": "constants graph_input_names graph_inputs inputs_to_check mutated_buffers "
    "mutated_inputs sizevars wrapper_code",
    "GuardBuilder": "guard_manager",
    "GuardManagerWrapper": "root",
    "MultiOutput": "skip_size_stride_alignment_checks",
    "OptimizedModule": "_orig_mod",
    "PatternMatcherPass": "apply patterns",
    "PyCodeCache": "modules",
    "StatelessSymbolicContext": "constraint_sizes",
    "TracingContext": "guards_context try_get",
}
"""Checked with their owner. At its use, a lost one would raise too late, or not at all."""

COLLECTIVES = ("_c10d_functional", "c10d_functional", "c10d", "_dtensor", "symm_mem")
"""Namespaces of ops, which a build without torch.distributed lacks."""


@functools.cache
def table() -> dict[str, str]:
    """For each of our names, torch's as `module:attribute`."""
    source = ast.parse(Path(__file__).read_text(encoding="utf-8"))
    paths: dict[str, str] = {}
    for line in next(node for node in source.body if isinstance(node, ast.If)).body:
        if isinstance(line, ast.Import):
            paths |= {alias.asname: f"{alias.name}:" for alias in line.names if alias.asname}
        elif isinstance(line, ast.ImportFrom):
            paths |= {a.asname or a.name: f"{line.module}:{a.name}" for a in line.names}
        elif isinstance(line, ast.Assign):
            paths[ast.unparse(line.targets[0])] = ast.unparse(line.value).replace(".", ":", 1)
    return paths


def resolve(name: str) -> Any:
    if name not in table():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path = table()[name].replace(":", ".").rstrip(".")
    try:
        value = pkgutil.resolve_name(table()[name])
    except (ImportError, AttributeError) as error:
        raise _missing(path) from error
    for member in MEMBERS.get(name, "").split():
        if not _has(value, member):
            raise _missing(f"{path}.{member}")
    return value


if not TYPE_CHECKING:  # mypy would accept any name.
    __getattr__ = resolve


def module_of(name: str) -> str:
    return table()[name].partition(":")[0]


def _has(owner: Any, member: str) -> bool:
    """An instance's attribute shows in its class only as a name in the code of a method."""
    bases = owner.__mro__ if isinstance(owner, type) else ()
    methods = (m for base in bases for m in vars(base).values() if type(m) is FunctionType)
    return hasattr(owner, member) or any(member in m.__code__.co_names for m in methods)


def _missing(path: str) -> Unavailable:
    version = importlib.import_module("torch").__version__
    return Unavailable(f"opgraft needs {path}, which torch {version} lacks. Use torch 2.11 to 2.14")


def _getter(*path: str) -> Callable[[Any], Any]:
    def get(owner: Any) -> Any:
        for name in path:
            try:
                owner = getattr(owner, name)
            except AttributeError as error:
                raise _missing(f"{type(owner).__name__}.{name}") from error
        return owner

    return get


schema_of, can_decompose = _getter("_schema"), _getter("_can_decompose")
version_of, storage_address = _getter("_version"), _getter("_cdata")
expr_of, hint_of = _getter("node", "expr"), _getter("node", "hint")
tracked_fakes_of = _getter("node", "shape_env", "tracked_fakes")
is_erased, flat_inputs_of = _getter("_erased"), _getter("_graph_module_flat_inputs")
source_name_of, callable_of = _getter("source", "name"), _getter("current_callable")


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    resolve("OptimizedModule")  # Or else every model would pass for one that is not compiled.
    return getattr(model, "_orig_mod", model)


def has_compiled_parts(model: Callable[..., Any]) -> bool:
    """Whether a call of it goes through torch.compile."""
    parts = [*model.modules()] if hasattr(model, "modules") else [model]
    forwards = (getattr(part, "forward", part) for part in parts)
    is_wrapped = any(hasattr(forward, "get_compiler_config") for forward in forwards)
    return is_wrapped or any(getattr(part, "_compiled_call_impl", None) for part in parts)


@contextlib.contextmanager
def as_if_compiling() -> Iterator[None]:
    """`torch.compiler.is_compiling()` is true in it."""
    module = resolve("compiler")
    before, module._is_compiling_flag = module._is_compiling_flag, True
    try:
        yield
    finally:
        module._is_compiling_flag = before


@contextlib.contextmanager
def watching_frames(see: Callable[[CodeType], object]) -> Iterator[None]:
    """`see` gets the code of each frame that Dynamo considers, whatever comes of that."""
    tracker = resolve("input_codes")
    add = tracker.add
    tracker.add = lambda code: (see(code), add(code))
    try:
        yield
    finally:
        tracker.add = add


def mutated_list(name: str, tensors: Sequence[Any]) -> dict[str, Any]:
    """The keywords by which `auto_functionalized_v2` takes the one list that an op writes."""
    indices = {f"_{name}_{index}_base_index": index for index in range(len(tensors))}
    return {"_all_bases": tensors, **indices, f"_{name}_length": len(tensors)}


@functools.cache
def parallel_for_address() -> int:
    """Of `at::parallel_for` in torch's stable C interface."""
    function = _getter("torch_parallel_for")(ctypes.CDLL(resolve("extension_file")))
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def release_threads() -> None:
    """Ends the calling thread's OpenMP workers, if there are any. They start again on demand."""
    soft = 1
    if pause := getattr(ctypes.CDLL(resolve("extension_file")), "omp_pause_resource_all", None):
        pause(soft)
