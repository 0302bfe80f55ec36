"""The kernels of linear layers. They also run gated MLPs and routers."""

from __future__ import annotations

from typing import ClassVar

from opgraft.declarations.kernel import Kernel
from opgraft.declarations.problem import Sizes


class LinearKernel(Kernel, frozen=True):
    patterns: ClassVar[tuple[str, ...]] = ("linear", "gated_mlp", "router")

    def results(self, sizes: Sizes) -> list[tuple[int, int]]:
        widths = sizes.attrs.out_features(sizes.shapes)
        return [(sizes.tokens, width) for width in widths[:: sizes.attrs.rows_per_channel]]
