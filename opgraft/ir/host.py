"""What the pipeline needs from a host beyond the IR itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from opgraft.ir.fused import FusedOp
from opgraft.ir.types import Dim, KernelDType, static_size, type_of


class Location(NamedTuple):
    module: str = ""
    """A path such as `layers.0.mlp.up_proj`."""
    source: str = ""
    """A file and line such as `modeling_llama.py:184`."""

    def __str__(self) -> str:
        if self.module and self.source:
            return f"{self.module} ({self.source})"
        return self.module or self.source or "an unknown place"


class Constant(NamedTuple):
    """What is known of a value that never changes."""

    dtype: KernelDType
    """The narrowest type that holds every bit of it."""
    private: bool
    """Whether one op alone reads it, and so may choose its layout."""
    why_wide: str = ""
    """What keeps it in fp32, if it is."""


class Facts:
    """Questions whose answers are not in the IR. These defaults are for IR with no host."""

    framework: str = "torch"
    """What users call the host."""
    cuda_graphs: bool = False
    """Whether launches are recorded once and replayed, so that a call costs the host nothing."""
    node_by_node: bool = False
    """Whether the host runs a graph as it stands, with no guards and no generated code."""
    own_ops: bool = False
    """Whether ops become fused ops of the host's own, and not calls of our kernels."""

    calls_python: bool = False
    """Whether a grafted op may be a Python function, as a user's kernel is."""

    def constant(self, value: SSAValue) -> Constant | None:
        return None

    def typical_size(self, dims: Sequence[Dim]) -> int | None:
        """The product of `dims` in the call that was traced. It promises nothing about others."""
        return static_size(dims)

    def assume_at_most(self, dims: Sequence[Dim], bound: int) -> bool:
        """Whether the product of `dims` is at most `bound`, in every call of this graph."""
        size = static_size(dims)
        return size is not None and size <= bound

    def set_apart(self, dims: Sequence[Dim], counts: Sequence[int]) -> bool:
        """Whether a call in which `dims` multiply to one of `counts` gets a graph of its own."""
        return False

    def contiguous_axis(self, value: SSAValue) -> int | None:
        """The axis along which neighbouring elements are expected to touch in memory."""
        return type_of(value).rank - 1

    def reorders_result(self, op: FusedOp[Any]) -> bool:
        """Whether the host expects a result in another layout than the contiguous one."""
        return False

    def copies_to_update(self, op: FusedOp[Any]) -> bool:
        """Whether the operands that it updates would have to be copied for it."""
        return False

    def node_type(self, op: FusedOp[Any]) -> str | None:
        """That of a grafted op's node, if the host's profiles go by it."""
        return None

    def is_from_transformers(self) -> bool:
        return False

    def obstacle(self, op: FusedOp[Any]) -> str | None:
        """Why the host could not take `op` into its graph, if it could not."""
        return None


class Host(Facts, ABC):
    """One graph of a host framework."""

    @abstractmethod
    def import_graph(self) -> ModuleOp: ...

    @abstractmethod
    def graft(self, module: ModuleOp) -> None:
        """Put the scheduled ops of `module` into the host's graph and drop what that left dead."""

    @abstractmethod
    def locate(self, host_id: str) -> Location: ...

    def locate_op(self, op: FusedOp[Any]) -> Location:
        """That of the first site of the op's own pattern."""
        at = next((r.at for r in op.site_remarks() if r.pattern == op.site_pattern()), None)
        return self.locate(at) if at else Location()
