"""`assert_equivalent` for an ONNX file, with a target whose kernels onnxruntime does not run."""

from __future__ import annotations

import shlex
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import onnx_ir as ir

from opgraft.common.staging import staging_for
from opgraft.hosts.onnx import saving
from opgraft.integrations.onnxruntime import rewrite
from opgraft.integrations.torch_compile.graphs import require_runner, stand_in_note
from opgraft.pipeline.options import Options
from opgraft.report import Report
from opgraft.runtime.launch import device_type_for
from opgraft.targets.detect import present_devices
from opgraft.targets.schema import Target
from opgraft.testing.onnx_files import require_equivalent
from opgraft.verify.onnx.feeds import Given, feeds_for
from opgraft.verify.onnx.files import Pair
from opgraft.verify.torch.node_kernels import NodeKernels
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
    _, hosts, report = rewrite.graft(file.model, target, options)
    report.files.update(file.files)
    expected.check(report)
    report.notes.extend(filter(None, [stand_in_note(target, device_type)]))
    grafts = {op: node for host in hosts for op, node in host.grafts.items()}
    kernels = NodeKernels(grafts, device_type)
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        rewritten = Path(folder) / "rewritten.onnx"
        with staging_for(rewritten, {}) as staging:
            saving.save(file, staging)
        pair = Pair(
            source, rewritten, inputs, dims, seed, is_rewrite=True, smallest=True, kernels=kernels
        )
        try:
            doubts = require_equivalent(pair)
        except WrongSite as wrong:
            wrong.reproduce = partial(_reproducer, wrong.reproduce, options.target)
            raise
    warn_of(doubts)
    return report


def _reproducer(reproduce: Reproduce, target: str | Path, folder: Path) -> Reproducer:
    """`opgraft verify` would run the CPU's kernel."""
    arguments = folder / "original.onnx", folder / "inputs.npz", target
    command = shlex.join([sys.executable, "-c", _REPRODUCER, *map(str, arguments)])
    return reproduce(folder)._replace(command=command)
