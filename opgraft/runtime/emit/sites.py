"""Says which of the model's tensors a grafted call reads and writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.host import Host
from opgraft.ir.op import host_ids
from opgraft.ir.types import type_of
from opgraft.runtime.emit.folder import Site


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

    results = op.result_shapes(op.attrs, [type_of(operand).shape for operand in op.operands])
    values = op.named_operands | dict(zip(results, op.results, strict=True))
    return Site(str(host.locate_op(op)), {name: source(value) for name, value in values.items()})
