"""Gets a model's graphs from Dynamo, and says whether and for which target we can graft them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule

from opgraft.common.extras import Unavailable, require
from opgraft.hosts.fx import internals
from opgraft.lowering.custom import PatternError
from opgraft.pipeline.options import Options, require_known
from opgraft.targets import adapter
from opgraft.targets.detect import resolve_target
from opgraft.targets.schema import Target

NO_GRAPH = "torch.compile found no graph: the call does no tensor work that it traces"
_is_leaving_none = ContextVar("is_leaving_none", default=False)
_NEEDED_SETTINGS = {
    "freezing": (False, "Inductor's freezing repacks weights for its own kernels"),
    "cpp_wrapper": (False, "Inductor's C++ wrapper cannot pass on our kernels' arguments"),
    "use_post_grad_passes": (True, "Inductor runs no graph pass, as in the mode `lite`"),
}


def target_for(options: Options, inputs: Sequence[Any]) -> Target:
    return resolve_target(options.target, [t.device for t in inputs if isinstance(t, torch.Tensor)])


def inductor_settings(options: Options) -> dict[str, Any]:
    if not options.mode:
        return {}
    require_known("mode", [options.mode], internals.list_mode_options())
    return dict(internals.list_mode_options(options.mode))


def setting_obstacle(settings: Mapping[str, Any]) -> str | None:
    """Why Inductor, with `settings` over its own, must be left to itself."""
    for name, (needed, otherwise) in _NEEDED_SETTINGS.items():
        if bool(settings.get(name, getattr(internals.inductor_config, name))) != needed:
            change = f"turn {'on' if needed else 'off'} torch._inductor.config.{name}"
            return f"{otherwise}, so this graph is left to it. For opgraft's kernels, {change}."
    return None


def refuse_torch_in_a_spaced_path(compiler_output: str) -> None:
    """Inductor's own error is a page of the linker's, which does not say what to do."""
    folder = str(Path(torch.__file__).parent)
    if " " in folder and "-ltorch" in compiler_output:
        raise Unavailable(
            f"Inductor cannot link its CPU code, since torch's path has a space in it: {folder}. "
            "Install torch into an environment whose path has none"
        ) from None


def require_runner(target: Target, emulate: bool) -> None:
    """Raises `Unavailable` if this machine lacks what runs the target's kernels."""
    if target.kernels == "wgsl":
        adapter.device()
    elif target.kernels == "mlir":
        require("torch_mlir.ir")
    elif target.kernels == "triton" and emulate:
        require("triton")


def emulation_note(target: Target, device_type: str) -> str | None:
    """Says so where grafted calls are expected to be slower than what they replace."""
    if target.kernels == "wgsl":
        copies = "copies its operands, weights too, to the adapter and its results back"
        return f"The shaders run on {adapter.adapter_name()}. Each call {copies}."
    if target.kernels == "mlir":
        return "The kernels are emulated on the CPU, by MLIR's execution engine."
    if target.kernels == "triton" and device_type == "cpu":
        return "The kernels are emulated on the CPU, by Triton's interpreter."
    return None


def gradient_obstacle(graph: GraphModule) -> str | None:
    # An input that the graph writes to is one of its results.
    written = graph.graph.find_nodes(op="placeholder") if torch.is_grad_enabled() else []
    nodes = (*graph.graph.output_node().all_input_nodes, *written)
    values = (node.meta.get("example_value") for node in nodes)
    if any(isinstance(t, torch.Tensor) and t.requires_grad and not t.is_leaf for t in values):
        return (
            "This graph needs gradients, so it is left to Inductor. For opgraft's kernels, call "
            "the model under torch.no_grad() or torch.inference_mode()."
        )
    return None


def call_once(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    backend: Callable[..., Any],
    dynamic: bool,
) -> Any:
    """One call through torch.compile, which leaves nothing behind in Dynamo."""
    with compiling_for_now():
        return compiled(model, backend=backend, dynamic=dynamic)(inputs, kwargs)


def compiled(model: Callable[..., Any], **how: Any) -> Callable[[Sequence[Any], Any], Any]:
    """It takes the inputs and the keywords. `how` is for torch.compile."""
    return partial(torch.compile(_call, **how), internals.uncompiled(model))


@contextlib.contextmanager
def compiling_for_now() -> Iterator[None]:
    """Without gradients. What torch.compile makes meanwhile is dropped afterwards."""
    # Dynamo's limits on recompiling a function would hide graphs from us.
    no_limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    with torch.no_grad(), _leaving_no_compiled_code(), internals.dynamo_config.patch(no_limits):
        try:
            yield
        except internals.BackendCompilerFailed as error:
            # These are for the user, who never named the backend that Dynamo would blame.
            if isinstance(cause := error.inner_exception, PatternError | Unavailable):
                raise cause from cause.__cause__
            raise


def refuse_bad_call(model: Callable[..., Any], inputs: Sequence[Any]) -> None:
    if hasattr(model, "main_input_name") and inputs and isinstance(inputs[0], Mapping):
        kind = type(inputs[0]).__name__
        raise TypeError(f"the model takes tensors, and no {kind}: pass that as kwargs=")
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    if any(getattr(value, "is_meta", False) for value in (*inputs, *parameters)):
        raise ValueError(
            "torch drops all work on the meta device: put the model on the CPU instead"
        )


def _call(self: Callable[..., Any], inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Named `self`, the model is the root of every module path."""
    return self(*inputs, **kwargs)


@contextlib.contextmanager
def _leaving_no_compiled_code() -> Iterator[None]:
    """Dynamo keeps it on the user's functions, where it counts towards their recompile limit.

    It also marks a function whose trace failed, and would never trace that again.
    """
    if _is_leaving_none.get():  # The outer one still needs its own, and drops ours with them.
        yield
        return
    traced, token = list[CodeType](), _is_leaving_none.set(True)
    try:
        with internals.watching_frames(traced.append):
            yield
    finally:
        _is_leaving_none.reset(token)
        for code in traced:
            internals.reset_code(code)
