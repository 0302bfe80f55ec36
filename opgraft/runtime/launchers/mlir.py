"""Runs a tiled MLIR program on the CPU, and holds what it really does to its schedule."""

from __future__ import annotations

import ctypes
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opgraft.common.extras import require
from opgraft.kernels.mlir.gated_mlp import ENTRY, OBSERVER, Event, Program
from opgraft.runtime.launchers import Call

# With the output channels innermost, a product vectorises and each sum keeps its order.
_CHANNELS_INNERMOST = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %named = transform.structured.match ops{["linalg.matmul"]} in %root
      : (!transform.any_op) -> !transform.any_op
    %generic = transform.structured.generalize %named : (!transform.any_op) -> !transform.any_op
    %done = transform.structured.interchange %generic iterator_interchange = [0, 2, 1]
      : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}
"""
_TO_LLVM = """builtin.module(
  convert-linalg-to-loops, expand-strided-metadata, lower-affine, canonicalize,
  arith-expand{include-bf16=true}, math-expand-ops{ops=rsqrt}, convert-scf-to-cf,
  convert-math-to-libm, convert-to-llvm, reconcile-unrealized-casts)"""

_running = threading.local()
_observer = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(
    lambda *event: _running.audit.observe(*event)
)


@dataclass
class Audit:
    """What one run did with its banks and its weights."""

    live: set[int] = field(default_factory=set)
    groups: list[int] = field(default_factory=list)
    """How many banks were live before each drain."""
    loads: Counter[tuple[int, ...]] = field(default_factory=Counter)
    misused: list[int] = field(default_factory=list)
    """Banks that were claimed while live, or drained while not."""
    _draining: bool = False

    @property
    def most_live(self) -> int:
        return max(self.groups, default=0)

    def observe(self, event: int, *values: int) -> None:
        if event == Event.LOAD:
            self.loads[values] += 1
            return
        bank, drains = values[0], event == Event.DRAIN
        if (bank in self.live) != drains:
            self.misused.append(bank)
        if drains and not self._draining:
            self.groups.append(len(self.live))
        (self.live.discard if drains else self.live.add)(bank)
        self._draining = drains

    def fault(self, program: Program, tokens: int) -> str | None:
        if self.misused or self.live:
            return f"bank {[*self.misused, *self.live][0]} is not drained once after each use"
        if self.most_live > program.kernel.banks:
            return f"{self.most_live} banks are live, and the schedule has {program.kernel.banks}"
        weight_tiles = itertools.product(
            range(0, tokens, program.kernel.tile[0]),
            range(2),
            range(0, program.matrices["out"].cols, program.bank_values),
            range(0, program.matrices["x"].cols, program.partitions),
        )
        if self.loads != Counter(weight_tiles):
            return "a weight tile is not loaded exactly once for each token tile"
        return None


def launcher(call: Call) -> Callable[[Sequence[torch.Tensor]], Audit]:
    program = call.instance()
    engine = _engine(program.source(audited=True))
    describe = require("torch_mlir.runtime").get_ranked_memref_descriptor

    def launched(tensors: Sequence[torch.Tensor]) -> Audit:
        # NumPy has no bf16, and a descriptor holds only an address and sizes.
        arrays = [
            tensor.detach().reshape(matrix.rows, matrix.cols).contiguous()
            .view(torch.int16 if tensor.element_size() == 2 else torch.int32).numpy()
            for tensor, matrix in zip(tensors, program.matrices.values(), strict=True)
        ]  # fmt: skip
        _running.audit = audit = Audit()
        engine.invoke(ENTRY, *(ctypes.pointer(ctypes.pointer(describe(a))) for a in arrays))
        if fault := audit.fault(program, len(arrays[0])):
            raise RuntimeError(f"the {program.kernel.name} kernel broke its schedule: {fault}")
        return audit

    return launched


@functools.lru_cache(maxsize=256)
def _engine(source: str) -> Any:
    ir = require("torch_mlir.ir")
    with ir.Context():
        module, script = ir.Module.parse(source), ir.Module.parse(_CHANNELS_INNERMOST)
        interpreter = require("torch_mlir.dialects.transform.interpreter")
        interpreter.apply_named_sequence(module, script.body.operations[0], script)
        require("torch_mlir.passmanager").PassManager.parse(_TO_LLVM).run(module.operation)
        engine = require("torch_mlir.execution_engine").ExecutionEngine(module, opt_level=3)
    engine.register_runtime(OBSERVER, _observer)
    return engine
