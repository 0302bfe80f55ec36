"""Reads discontinuous ATen ops as the choices that they make."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opgraft.hosts.fx.call import by_name
from opgraft.hosts.fx.internals import to_copy
from opgraft.verify.choices import Choices, Ranking, Step
from opgraft.verify.compare import Array
from opgraft.verify.torch.float64 import array_of

aten = torch.ops.aten

_WITH_VALUES = (aten.topk.default, aten.sort.default, aten.sort.stable, aten.max.dim, aten.min.dim)
_INDICES_ONLY = (aten.argmax.default, aten.argmin.default)
_LEVELS: dict[object, Callable[[Array], Array]] = {
    **dict.fromkeys((aten.gt, aten.ge, aten.lt, aten.le, aten.eq, aten.ne, aten.sign), np.sign),
    aten.round: np.rint,
    aten.floor: np.floor,
    aten.ceil: np.ceil,
    aten.trunc: np.trunc,
}


def chosen(func: Any, args: Sequence[Any], kwargs: Any, result: Any, choose: Choices) -> Any:
    """The op's result, with what `choose` gives in the place of its own."""
    x, packet = args[0] if args else None, func.overloadpacket
    if not isinstance(x, torch.Tensor) or not x.is_floating_point() or not (x.ndim and x.numel()):
        return result
    place = f"`{packet.__name__}`"
    if func in (*_WITH_VALUES, *_INDICES_ONLY):
        named, own = by_name(func, args, kwargs), result[1] if func in _WITH_VALUES else result
        scores, axis = (x.flatten(), 0) if named["dim"] is None else (x, named["dim"])
        shape = [*scores.shape]
        shape[axis] = own.numel() * shape[axis] // scores.numel()
        picked, is_sorted = array_of(own).reshape(shape), named.get("sorted", True)
        breaks_ties = packet not in (aten.topk, aten.sort)
        ranking = Ranking(place, array_of(scores), picked, axis, is_sorted, breaks_ties)
        indices = torch.from_numpy(choose(ranking)).to(own.device, copy=True)
        own.copy_(indices.reshape(own.shape))
        if func in _WITH_VALUES:
            result[0].copy_(scores.gather(axis, indices).reshape(own.shape))
        return result
    level = _LEVELS.get(packet) if func is not aten.round.decimals else None
    if packet is to_copy and not (result.is_floating_point() or result.is_complex()):
        level = np.sign if result.dtype == torch.bool else np.trunc
    if level and x.layout == torch.strided:
        # A number is compared in the tensor's own type.
        tensors = (
            a if torch.is_tensor(a) else x.new_tensor(a, dtype=torch.float64).to(x.dtype)
            for a in args
        )
        step = Step(place, tuple(map(array_of, tensors)), array_of(result), level)
        taken = choose(step)
        result.copy_(
            torch.from_numpy(taken.astype(np.float64) if result.is_floating_point() else taken)
        )
    return result
