"""`assert_equivalent` for an ONNX file, with a target whose kernels onnxruntime does not run."""

from __future__ import annotations

import shlex
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch

from opgraft.common.staging import staging_for
from opgraft.declarations.kernel import kernel_for
from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.hosts.onnx import saving
from opgraft.hosts.onnx.signature import Signature
from opgraft.integrations.onnxruntime import rewrite
from opgraft.integrations.torch_compile.graphs import emulation_note, require_runner
from opgraft.ir.fused import FusedOp
from opgraft.pipeline.options import Options
from opgraft.report import Report
from opgraft.runtime import launch
from opgraft.runtime.launch import device_type_for
from opgraft.targets.detect import present_devices
from opgraft.targets.schema import Target
from opgraft.testing.onnx_files import require_equivalent
from opgraft.verify.onnx.feeds import Given, feeds_for
from opgraft.verify.onnx.files import Pair
from opgraft.verify.torch.float64 import array_of
from opgraft.verify.verdict import Expectation, Reproduce, Reproducer, WrongSite, warn_of

_REPRODUCER = (
    "import sys; from opgraft.testing import assert_equivalent; "
    "assert_equivalent(*sys.argv[1:3], target=sys.argv[3])"
)


def check(
    source: Path,
    inputs: Given,
    dims: Mapping[str, int],
    seed: int,
    options: Options,
    target: Target,
    expected: Expectation,
) -> Report:
    require_runner(target, emulate=True)
    present = [device.type for device in present_devices()]
    device_type = device_type_for(target.kernels, present, emulate=True)
    file = rewrite.load_inlined(source)
    # As in `emit`, the ops and schedules are those for fixed sizes.
    feeds, _ = feeds_for(file.model, inputs, dims, seed, smallest=True)
    for value in (value for value in file.model.graph.inputs if value.name in feeds):
        value.shape = ir.Shape(feeds[str(value.name)].shape)
    edit, report = rewrite.graft(file.model, target, options)
    report.files.update(file.files)
    expected.check(report)
    report.notes.extend(filter(None, [emulation_note(target, device_type)]))
    grafts = {op: node for host in edit.hosts for op, node in host.grafts.items()}
    kernels = _NodeKernels(grafts, device_type)
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        rewritten = Path(folder) / "rewritten.onnx"
        with staging_for(rewritten, {}) as staging:
            saving.save(file, staging)
        pair = Pair(
            source, rewritten, inputs, dims, seed, is_rewrite=True, smallest=True, kernels=kernels
        )
        try:
            caveats = require_equivalent(pair)
        except WrongSite as wrong:
            wrong.reproduce = partial(_reproducer, wrong.reproduce, options.target)
            raise
    warn_of(caveats)
    return report


def _reproducer(reproduce: Reproduce, target: str | Path, folder: Path) -> Reproducer:
    """`opgraft verify` would run the CPU's kernel."""
    arguments = folder / "original.onnx", folder / "inputs.npz", target
    command = shlex.join([sys.executable, "-c", _REPRODUCER, *map(str, arguments)])
    return reproduce(folder)._replace(command=command)


class _NodeKernels:
    """Runs grafted nodes with their target's kernels, and not in onnxruntime."""

    def __init__(self, grafts: Mapping[FusedOp[Any], ir.Node], device_type: str) -> None:
        self._device_type = device_type
        self._calls = {_key(node): (op, Signature.of(op), op.spec()) for op, node in grafts.items()}

    def run(self, node: ir.Node, inputs: list[Any]) -> list[Any]:
        op, signature, spec = self._calls[_key(node)]
        # Dynamic sizes of one name may broadcast.
        pairs, sizes = list(zip(signature.operands, inputs, strict=True)), dict[int | str, int]()
        for operand, array in pairs:
            named = zip(operand.shape, array.shape, strict=True)
            sizes |= {dim: size for dim, size in named if size != 1}
        tensors = [
            _tensor(array)
            .to(self._device_type, TORCH_DTYPES[operand.dtype])
            .expand([sizes.get(dim, 1) for dim in operand.shape])
            for operand, array in pairs
        ]
        return [array_of(result) for result in launch.run(op.pattern(), tensors, spec)]

    def splits_weight(self, node: ir.Node) -> bool:
        op = self._calls[_key(node)][0]
        assert op.schedule is not None
        family, variants = op.schedule.kernels, op.schedule.variants
        return any(kernel_for(family, op.pattern(), v).splits_weight for v in variants)


def _key(node: ir.Node) -> tuple[str, str | None]:
    """It stays the same when the model is saved and loaded."""
    return node.op_type, node.outputs[0].name


def _tensor(array: Any) -> torch.Tensor:
    """torch takes no bf16 array."""
    return torch.tensor(array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array)
