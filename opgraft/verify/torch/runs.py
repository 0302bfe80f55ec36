"""Calls a torch model several times from one state, and reads what each call returns and writes."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.internals import TorchDispatchMode, tree_leaves, tree_map_only
from opgraft.hosts.fx.sizes import memory_order
from opgraft.verify.choices import Choices, Taken
from opgraft.verify.compare import Array
from opgraft.verify.torch import site_checks
from opgraft.verify.torch.discontinuous import chosen
from opgraft.verify.torch.float64 import array_of, call_in_float64, written_by
from opgraft.verify.torch.model_state import ModelState, leaves
from opgraft.verify.torch.routing import taken_by

aten = torch.ops.aten
_SMALL_STATE = 256
Invoke = Callable[[Sequence[Any], dict[str, Any]], Any]


class Observed(NamedTuple):
    outputs: dict[str, Array]
    orders: dict[str, list[int]]
    """Each output's axes in memory, outermost first."""
    state: dict[str, Array]
    """The inputs after the call, and any other tensor that the original writes."""


class ModelUnderTest:
    def __init__(
        self, model: Callable[..., Any], inputs: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.model, self.arguments = model, dict[str, Any](inputs=inputs, kwargs=kwargs)
        self.before = _arrays(_tensors_of(self.arguments))
        self._state = ModelState(model)
        self.choices = Choices()
        """Those of the first eager run."""
        self._written: list[tuple[torch.Tensor, torch.Tensor]] | None = None

    def eagerly(self, in_float64: bool = False, choices: Choices | None = None) -> Observed:
        """The first such run, which must come before any other, shows what the model writes."""
        mode = _Eager(in_float64, self.choices if self._written is None else choices)

        def invoke(inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            mode.own.update(map(_memory_of, _tensors_of([inputs, kwargs]).values()))
            functions = _WideningOnError() if in_float64 else contextlib.nullcontext()
            try:
                with torch.compiler.set_stance("force_eager"), functions, mode:
                    return self.model(*inputs, **kwargs)
            finally:
                if self._written is None:
                    self._written = mode.undo_log

        return self.observe(invoke)

    def observe(self, invoke: Invoke) -> Observed:
        """Gives `invoke` its own copy of the inputs, and undoes what it does to the model."""
        arguments = self._copied_arguments()
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.no_grad(), torch.random.fork_rng(devices), self._restoring():
            results = dict(leaves(invoke(arguments["inputs"], arguments["kwargs"]), "output"))
            given = _tensors_of(arguments) | self._state.new_tensors()
            for index, (tensor, _) in enumerate(self._written or ()):
                given[self._state.names.get(id(tensor), f"written tensor {index}")] = tensor
            dense = {name: t for name, t in results.items() if _is_dense(t)}
            orders = {name: memory_order(tensor) for name, tensor in dense.items()}
            return Observed(_arrays(results), orders, _arrays(given))

    @contextlib.contextmanager
    def repeating(self) -> Iterator[Callable[[Invoke], Callable[[], None]]]:
        """Gives a function that makes a call repeatable, at little cost for each repetition.

        A cache then neither grows nor moves on. Its keys and values are put back only at the end.
        """
        inputs, kwargs = self._copied_arguments().values()
        states = [*map(ModelState, (self.model, *inputs, *kwargs.values()))]
        with self._restoring():
            with torch.compiler.set_stance("force_eager"), _Eager(False, None) as mode:
                self.model(*inputs, **kwargs)
            first = {id(tensor): (tensor, earlier) for tensor, earlier in reversed(mode.undo_log)}
            counters = [pair for pair in first.values() if _may_count(pair[0])]
            tensors, values = ([pair[side] for pair in counters] for side in range(2))
            changed = [state for state in states if state.narrow_to_changes()]
            del mode, first

            def rewind() -> None:
                for state in changed:
                    state.restore()
                if tensors:
                    internals.foreach_copy_(tensors, values)

            def repeatable(invoke: Invoke) -> Callable[[], None]:
                def call() -> None:
                    invoke(inputs, kwargs)
                    rewind()

                return call

            rewind()
            yield repeatable

    def _copied_arguments(self) -> dict[str, Any]:
        tensors = _tensors_of(self.arguments).values()
        detached = {id(t): t.detach().clone() for t in tensors if not t.is_leaf}
        return copy.deepcopy(self.arguments, detached | self._modules_among_inputs())

    def _modules_among_inputs(self) -> dict[int, Any]:
        parts = tree_leaves(self.arguments)
        return {id(leaf): leaf for leaf in parts if isinstance(leaf, torch.nn.Module)}

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            for tensor, earlier in reversed(self._written or ()):
                tensor.data.copy_(earlier)
            self._state.restore()


class Recorder(TorchFunctionMode):
    """Notes the top-k calls of Inductor's generated code, and those inside our own calls."""

    def __init__(self, taken: list[Taken]) -> None:
        self.taken = taken

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is aten.topk.default:
            self.taken.append(Taken(array_of(result[1]), array_of(args[0])))
        elif func in (site_checks.run, torch.ops.opgraft.checked.default) and args[2] == "routing":
            self.taken += taken_by(args[0], args[1], result[0])
        return result


class _Eager(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, in_float64: bool, choices: Choices | None) -> None:
        TorchDispatchMode.__init__(self)
        self.in_float64, self.choices = in_float64, choices
        self.own: set[int] = set()
        """The memory that is this call's alone."""
        self.undo_log: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each other tensor that it writes, with what that held."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, internals.HigherOrderOperator):
            return func(*tree_map_only(Callable, self._inside, args), **kwargs)  # type: ignore[call-overload]
        written = written_by(func, args, kwargs)
        # In training, batch norm writes its statistics, and its schema does not say so.
        undeclared = filter(torch.is_tensor, args[1:]) if _trains_batch_norm(func, args) else ()
        self.undo_log += [
            (t, t.clone()) for t in (*written, *undeclared) if _memory_of(t) not in self.own
        ]
        result = (call_in_float64 if self.in_float64 else operator.call)(func, *args, **kwargs)
        if self.choices and not written:
            result = chosen(func, args, kwargs, result, self.choices)
        if not (written or func.is_view) or func is aten.lift_fresh.default:
            self.own.update(_memory_of(t) for t in tree_leaves(result) if torch.is_tensor(t))
        return result

    def _inside(self, branch: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with self:
                return branch(*args)

        return call


class _WideningOnError(TorchFunctionMode):
    """Attention and convolutions compare their operands' types before any op is dispatched."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, (args, kwargs)
            )
            return func(*args, **kwargs or {})


def _may_count(tensor: torch.Tensor) -> bool:
    is_index = tensor.dtype in (torch.int32, torch.int64, torch.bool)
    return is_index or tensor.numel() <= _SMALL_STATE


def _trains_batch_norm(func: Any, args: Sequence[Any]) -> bool:
    return "batch_norm" in func.name() and any(argument is True for argument in args)


def _memory_of(tensor: torch.Tensor) -> int:
    is_strided = tensor.layout == torch.strided
    return int(internals.storage_address(tensor.untyped_storage())) if is_strided else id(tensor)


def _is_dense(value: object) -> bool:
    strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return strided and 0 not in value.stride()  # type: ignore[attr-defined]


def _arrays(values: Mapping[str, Any]) -> dict[str, Array]:
    return {
        name: array_of(value) if isinstance(value, torch.Tensor) else np.array(value)
        for name, value in values.items()
    }


def _tensors_of(value: Any) -> dict[str, torch.Tensor]:
    parts = value.items() if isinstance(value, dict) else [("", value)]
    found = (leaf for name, part in parts for leaf in leaves(part, name))
    return {name: leaf for name, leaf in found if isinstance(leaf, torch.Tensor)}
