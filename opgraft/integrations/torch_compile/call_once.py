"""Makes one call of a model through torch.compile, and leaves nothing behind in Dynamo."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._dynamo.exc import BackendCompilerFailed

from opgraft.common.extras import Unavailable
from opgraft.lowering.custom import PatternError


def call_once(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    backend: Callable[..., Any],
    dynamic: bool,
) -> Any:
    # Dynamo's limits on recompiling a function would hide graphs from us.
    no_limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    with torch.no_grad(), _leaving_no_compiled_code(), torch._dynamo.config.patch(no_limits):
        compiled = torch.compile(_call, backend=backend, dynamic=dynamic)
        try:
            return compiled(uncompiled(model), inputs, kwargs)
        except BackendCompilerFailed as error:
            # These are for the user, who never named the backend that Dynamo would blame.
            if isinstance(cause := error.inner_exception, PatternError | Unavailable):
                raise cause from cause.__cause__
            raise


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    return getattr(model, "_orig_mod", model)


def refuse_meta(model: Callable[..., Any], inputs: Sequence[Any]) -> None:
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
    """Dynamo keeps it on the user's functions, where it counts towards their recompile limit."""
    compiled: list[CodeType] = []
    try:
        with register_bytecode_hook(lambda code, _: compiled.append(code)):
            yield
    finally:
        for code in compiled:
            reset_code(code)
