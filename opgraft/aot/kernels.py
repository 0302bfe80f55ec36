"""Turns grafted calls into the files of their family, with what a launch needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
from xdsl.ir import SSAValue

from opgraft.aot.folder import Emitted, Folder, Kernel, Site
from opgraft.declarations.kernel import kernel_for
from opgraft.declarations.views import Views
from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.linear import with_panels
from opgraft.ir.host import Host
from opgraft.ir.op import Attrs, host_ids
from opgraft.ir.schedule import Variant
from opgraft.ir.types import static_size
from opgraft.kernels.cpu.instance import HEADERS
from opgraft.kernels.instances import instantiate
from opgraft.kernels.mlir.gated_mlp import ENTRY
from opgraft.kernels.wgsl.buffers import buffer_bytes
from opgraft.report import Report
from opgraft.runtime.launchers import triton_process
from opgraft.targets.schema import GpuTarget, Target

Code = tuple[dict[str, bytes], list[dict[str, Any]]]
"""Files by name, and launches."""


class Call(NamedTuple):
    """A call of a fused op, at fixed sizes."""

    pattern: str
    attrs: Attrs
    variant: Variant
    views: Views
    problem: str

    @classmethod
    def of(cls, op: FusedOp[Any], views: Views, attrs: Attrs | None = None) -> Call:
        """`attrs` are the op's, once its weights are packed."""
        assert op.schedule is not None
        variant = op.schedule.variant_for(static_size(op.token_dims) or 0)
        return cls(op.pattern(), attrs or op.attrs, variant, views, op.describe())

    def instance(self, family: str) -> Any:
        return instantiate(self.attrs, kernel_for(family, self.pattern, self.variant), self.views)


def write_kernels(
    calls: Iterable[tuple[Call | None, Site]],
    target: Target,
    report: Report,
    folder: Folder,
    progress: Callable[[str], object] = lambda step: None,
) -> Emitted:
    """A site with no fixed sizes has no call. No name from the model gets into a file's name."""
    distinct: dict[str, tuple[Call, list[Site]]] = {}
    for call, site in calls:
        if call:
            distinct.setdefault(repr(call), (call, []))[1].append(site)
        else:
            why = "a size of it is zero, or is known only when it runs"
            report.notes.append(f"The call at {site.location} is left out: {why}.")
    files, kernels, counts = dict[str, bytes](), list[Kernel](), Counter[str]()
    for call, sites in distinct.values():
        progress(f"writing kernel {len(kernels) + 1} of {len(distinct)}")
        name = f"{call.pattern}_{counts[call.pattern]}"
        counts[call.pattern] += 1
        own, launches = code_for(name, call, target)
        files |= own
        tensors = {tensor: view._asdict() for tensor, view in call.views.items()}
        attrs, schedule = map(msgspec.to_builtins, (with_panels(call.attrs, {}), call.variant))
        kernels.append(
            Kernel(name, call.pattern, call.problem, attrs, sites, schedule, tensors, launches)
        )
    return folder.write(files, kernels, report)


def code_for(name: str, call: Call, target: Target) -> Code:
    if isinstance(target, GpuTarget):
        compiler = "opgraft.aot.triton_code:compiled"
        try:
            code: Code = triton_process.call(False, compiler, name, call, target)
        except triton_process.Failed as error:
            what = f"the {call.pattern} of {call.problem}"
            where = f"limits.architecture = {target.limits.architecture}"
            raise ValueError(f"Triton cannot compile {what} for {where}: {error}") from None
        return code
    write = {"cpu": _cpp, "wgsl": _wgsl, "mlir": _tiled_mlir}[target.kernels]
    return write(name, call.instance(target.kernels), list(call.views))


def _cpp(name: str, instance: Any, tensors: Sequence[str]) -> Code:
    program = instance.program(tensors)
    headers = (file for file in sorted(HEADERS.glob("*.h")) if "onnxruntime" not in file.name)
    files = {f"{name}.cpp": program.source(name).encode()}
    launch = {
        "file": f"{name}.cpp",
        "entry": name,
        "arguments": ["launch", *tensors],
        "sizes": program.sizes,
        "scalars": program.scalars,
    }
    return files | {file.name: file.read_bytes() for file in headers}, [launch]


def _wgsl(name: str, dispatches: Any, _: Sequence[str]) -> Code:
    sources = list(dict.fromkeys(shader.source for shader, _ in dispatches))
    files = {source: f"{name}{f'_{i}' if i else ''}.wgsl" for i, source in enumerate(sources)}
    launches = [
        {
            "file": files[shader.source],
            "entry": "main",
            "workgroup": shader.workgroup,
            "grid": shader.grid,
            "shared_bytes": shader.shared_bytes,
            "buffer_bytes": buffer_bytes(tensors),
            "placements": msgspec.to_builtins(tensors),
        }
        for shader, tensors in dispatches
    ]
    return {file: source.encode() for source, file in files.items()}, launches


def _tiled_mlir(name: str, program: Any, tensors: Sequence[str]) -> Code:
    launch = {
        "file": f"{name}.mlir",
        "entry": ENTRY,
        "arguments": list(tensors),
        "types": [program.type_of(tensor) for tensor in tensors],
        "banks": program.kernel.banks,
    }
    return {f"{name}.mlir": program.source().encode()}, [launch]


def site_of(op: FusedOp[Any], host: Host, name_of: Callable[[str], str | None]) -> Site:
    """`name_of` gives the user's own name for a host value, if it has one."""

    def source(value: SSAValue) -> str:
        ids, owner = host_ids(value), value.owner
        if name := next(filter(None, map(name_of, ids)), None):
            return name
        if isinstance(owner, core.ViewOrCast):
            details = (f", {k}={v}" for k, v in msgspec.structs.asdict(owner.attrs).items())
            return f"{owner.name.removeprefix('core.')}({source(owner.input)}{''.join(details)})"
        return f"<from {host.locate(ids[0])}>"

    values = op.named_operands | op.named_results
    return Site(str(host.locate_op(op)), {name: source(value) for name, value in values.items()})
