"""What a contender must pass before it is timed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import relative_error
from torch import Tensor
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from opgraft import Report

ROWS_WIDENED_AT_ONCE = 8192


class CheckFailed(Exception):
    pass


def require_accurate(
    results: Sequence[Tensor], eager: Sequence[Tensor], exact: Sequence[Tensor], floor: float = 1e-6
) -> float:
    """The worst relative L2 error. Each may be twice eager's, plus `floor`."""
    errors = []
    for index, (result, theirs, truth) in enumerate(zip(results, eager, exact, strict=True)):
        if (result.shape, result.dtype) != (theirs.shape, theirs.dtype):
            raise CheckFailed(f"result {index} is {result.dtype} {tuple(result.shape)}")
        error, allowed = relative_error(result, truth), 2 * relative_error(theirs, truth) + floor
        if not error <= allowed:
            raise CheckFailed(f"result {index} is off by {error:.2e}, and may be by {allowed:.2e}")
        errors.append(error)
    return max(errors)


def require_greedy(tokens: Tensor, eager_logits: Tensor, exact_logits: Tensor) -> None:
    """Rounding decides near ties, so a token may trail the best by what eager's errors allow."""
    gap = (exact_logits.amax(-1) - exact_logits.gather(-1, tokens[..., None])[..., 0]).max()
    allowed = 3 * (eager_logits - exact_logits).abs().max()
    if not gap <= allowed:
        raise CheckFailed(f"a token's logit trails the best by {gap:.3f}, and may by {allowed:.3f}")


def require_generated(model: Any, ids: Tensor, mask: Tensor, banned: int) -> None:
    """`ids` came from a greedy call on a prompt with that `mask`, which held one token back."""
    count = ids.shape[1] - mask.shape[1]
    mask = F.pad(mask, (0, count - 1), value=1)
    given = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    forward = partial(model, ids[:, :-1], **given, logits_to_keep=count, use_cache=False)
    with ModelInFloat64():
        exact = forward().logits
    eager = forward().logits
    exact[..., banned] = eager[..., banned] = -100
    require_greedy(ids[:, -count:], eager, exact)


def require_near_eager(model: Any, ids: Tensor, prompt: int, banned: int) -> None:
    """For a quantised model, which has no float64. A wrong token trails by several deviations."""
    count = ids.shape[1] - prompt
    for row in ids:
        logits = model(row[None, :-1], logits_to_keep=count, use_cache=False).logits[0].float()
        allowed, logits[:, banned] = logits.std() / 2, -100
        if not (gap := (logits.amax(-1) - logits[range(count), row[prompt:]]).max()) <= allowed:
            raise CheckFailed(
                f"a token's logit trails the best by {gap:.3f}, and may by {allowed:.3f}"
            )


def require_grafted(report: Report, at_least: Mapping[str, int]) -> None:
    for pattern, count in at_least.items():
        if report.fused[pattern] < count:
            raise CheckFailed(f"{count} {pattern} should be grafted:\n{report}")


def require_cuda_graphs() -> None:
    if counters["inductor"].pop("cudagraph_skips", 0):
        raise CheckFailed("Inductor skipped CUDA graphs, so the host would be timed")


def in_float64(function: Callable[..., Any], arguments: Sequence[Tensor]) -> Any:
    """The function's own casts to fp32 widen too."""

    class Widening(TorchFunctionMode):
        def __torch_function__(
            self, called: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return args[0].double() if called is Tensor.float else called(*args, **(kwargs or {}))

    with Widening():
        return function(*(x.double() if x.is_floating_point() else x for x in arguments))


class ModelInFloat64(TorchFunctionMode):
    """Runs a language model in float64, without room for a float64 copy of its weights."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear:
            x, weight, bias, *_ = (*args, None)
            parts = weight.split(ROWS_WIDENED_AT_ONCE)
            result = torch.cat([x.double() @ part.double().T for part in parts], -1)
            return result if bias is None else result + bias
        if function in (Tensor.matmul, Tensor.__matmul__, torch.addmm, F.layer_norm):
            args, kwargs = tree_map_only(Tensor, Tensor.double, (args, kwargs))
        result = function(*args, **(kwargs or {}))
        return result.double() if function is F.embedding else result
