"""Keeps Inductor from decomposing or padding matmuls until our pass has seen them.

Inductor turns some into a product and a sum before any pass runs: under `max-autotune` on a GPU,
every one with a single token. On a GPU it also pads unaligned ones, after which the weight looks
computed. We hold both back, and apply them to what we leave.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.internals import V, inductor_config, select_decomp_table
from opgraft.integrations.torch_compile.attention_patterns import (
    checked_patterns,
    checking_attention,
)

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class _DecompTable(dict[Any, Callable[..., Any]]):
    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor pickles the table into its cache key, and skips the cache if that fails."""
        return decomp_table, ()


def decomp_table() -> dict[Any, Callable[..., Any]]:
    """Inductor's, without its decompositions of matmuls."""
    return _DecompTable({op: f for op, f in select_decomp_table().items() if op not in _MATMULS})


def trace_for(compiler: Callable[..., Any], graph: GraphModule, inputs: Sequence[Any]) -> Any:
    """A Dynamo backend in which `compiler` takes Inductor's place, and gets what our pass would."""

    def after_first_passes(module: GraphModule, *arguments: Any, **named: Any) -> Any:
        # The order of nodes is that of the layers in a merged op, and so part of a tuning key.
        if inductor_config.reorder_for_locality:
            internals.reorder_for_locality(module.graph)
            module.recompile()
        return compiler(module, *arguments, **named)

    # A cache hit would skip `compiler`.
    with (
        internals.functorch_config.patch(enable_autograd_cache=False),
        inductor_config.patch(fx_graph_cache=False, shape_padding=False),
        checking_attention(),
    ):
        return internals.compile_fx(
            graph, inputs, inner_compile=after_first_passes, decompositions=decomp_table()
        )


def decompose_matmuls(graph: Graph) -> None:
    table = select_decomp_table()
    for op in filter(table.__contains__, _MATMULS):
        for node in graph.find_nodes(op="call_function", target=op):
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
            with V.fake_mode:
                applies = table[op](*args, **kwargs) is not NotImplemented
            if applies:
                _decompose(node, op)
            elif op is not torch.ops.aten.addmm.default and _is_outer_product(args[0]):
                _decompose(node, op, lambda column, row: (column * row).contiguous())


def _is_outer_product(column: torch.Tensor) -> bool:
    """As RoPE's angles are. torch 2.11 gives one to cuBLAS, which splits a kernel in three."""
    return statically_known_true(column.shape[-1] == 1)


def pad_matmuls(graph: Graph) -> None:
    """Inductor's shape padding, which is among its joint-graph patterns that end in a matmul."""
    padding = checked_patterns(("call_function", op) for op in _MATMULS)
    with inductor_config.patch(shape_padding=True):
        padding.apply(graph)


def keep_int8_products(graph: Graph) -> None:
    """Inductor would give `x @ codes.to(x.dtype) * scales` to `_weight_int8pack_mm`.

    On a GPU that is far slower than the ops that it replaces. Its pattern needs the product first.
    """
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
        product, scales = list[Any](node.args)
        if getattr(product, "target", None) is torch.ops.aten.reshape.default:
            product = product.args[0]
        is_product = getattr(product, "target", None) in _MATMULS and isinstance(scales, Node)
        if is_product and node.meta["val"].is_cuda and _reads_int8(product.args[1]):
            node.args = node.args[::-1]


def _reads_int8(node: Node) -> bool:
    while node.meta["val"].dtype != torch.int8 and len(sources := _tensors_of(node)) == 1:
        node = sources[0]
    return bool(node.meta["val"].dtype == torch.int8)


def _tensors_of(node: Node) -> list[Node]:
    return [n for n in node.all_input_nodes if isinstance(n.meta.get("val"), torch.Tensor)]


def _decompose(node: Node, op: Callable[..., Any], into: Callable[..., Any] | None = None) -> None:
    match = internals.CallFunctionVarArgs(op).match(node)
    assert isinstance(match, internals.Match)
    match.replace_by_example(lambda *args: (into or op)(*args, **node.kwargs), node.args)
