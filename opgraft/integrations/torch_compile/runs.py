"""Finds the runs of C++ calls in a grafted graph, and puts one replay in place of each."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Graph, Node, map_arg

from opgraft.hosts.fx.attention import is_pure
from opgraft.hosts.fx.grafter import PROVENANCE, Graft, erase_if_dead
from opgraft.hosts.fx.importer import has_streams
from opgraft.hosts.fx.in_place import is_copy_back
from opgraft.hosts.fx.internals import (
    OpOverload,
    auto_functionalized_v2,
    get_node_storage,
    mutated_list,
    tree_leaves,
)
from opgraft.hosts.fx.sizes import hints
from opgraft.integrations.torch_compile import direct_calls
from opgraft.ir.fused import custom_ops
from opgraft.runtime.runs import Call, Run, View

_VIEWS = "alias expand permute reshape select slice split split_with_sizes squeeze t transpose"
_VIEWS += " unbind unsqueeze view view_as_real"
_MOST_MOVED_BYTES = 1 << 20
"""Other ops move to before or after a run. Their results, and the run's that they read, are
then all held at once."""


class Runs(NamedTuple):
    found: bool = False
    whole: Run | None = None
    """If the graph does nothing else: the same, on the graph's own inputs and outputs."""


class _Site(NamedTuple):
    """Its operands are read from the node each time, since merging a run replaces some."""

    node: Node
    pattern: str
    fresh: int
    """How many of its results are new. The rest are what it has written."""

    @property
    def read(self) -> list[Node]:
        return cast(list[Node], self.node.kwargs.get("operands") or self.node.args[0])

    @property
    def written(self) -> list[Node]:
        return cast(list[Node], self.node.kwargs.get("_all_bases", []))

    @property
    def spec(self) -> str:
        return str(self.node.kwargs.get("spec") or self.node.args[1])

    def results(self) -> dict[Node, int]:
        """The nodes that take its new results, each with an index."""
        return {node: index for node, index in self._items() if index < self.fresh}

    def updates(self) -> dict[Node, Node]:
        """Those that take what it has written, each with that operand."""
        items = self._items()
        return {
            node: self.written[index - self.fresh] for node, index in items if index >= self.fresh
        }

    def _items(self) -> list[tuple[Node, int]]:
        return [(user, cast(int, user.args[1])) for user in self.node.users]


def merge_runs(graph: Graph, grafts: Sequence[Graft]) -> Runs:
    sites = {site.node: site for graft in grafts if (site := _site(graft))}
    if not sites or has_streams(graph):
        return Runs()
    groups = [*_groups(graph, sites)]
    whole = groups[0].as_whole(graph) if len(groups) == 1 else None
    for group in (long := [group for group in groups if len(group.sites) > 1]):
        group.merge(graph)
    graph.lint()
    return Runs(bool(long or whole), whole)


def _site(graft: Graft) -> _Site | None:
    op, call = graft.op, graft.call
    if op.schedule is None or op.schedule.kernels != "cpu" or type(op) in custom_ops():
        return None
    if op.updates and call.target is not auto_functionalized_v2:
        return None
    return _Site(call, op.pattern(), len(op.results) - len(op.updates))


def _groups(graph: Graph, sites: Mapping[Node, _Site]) -> Iterator[_Group]:
    group = None
    for node in graph.nodes:
        site = sites.get(node)
        if group and (group.takes(site) if site else group.passes(node)):
            continue
        if group:
            yield group
        group = _Group(site) if site else None


class _Group:
    """The calls of one run, and the nodes among them that need their results."""

    def __init__(self, first: _Site) -> None:
        self.sites: list[_Site] = []
        self._own: dict[Node, None] = {}
        """The calls' new results, and views of those."""
        self._dependents: dict[Node, None] = {}
        self._among = 0
        """How many of the dependents come before the last call."""
        self._read: set[object] = set()
        self._written: set[object] = set()
        self._moved_bytes = 0
        self._add(first)

    def takes(self, site: _Site) -> bool:
        """A cache that it writes is none of any other call's business."""
        read, written = _storages(site.read), _storages(site.written)
        if read & self._written or written & (self._read | self._written):
            return False
        needed = (*(node for node in site.read if node not in self._own), *site.written)
        if any(node in self._dependents for node in needed):
            return False
        self._add(site)
        return True

    def _add(self, site: _Site) -> None:
        self.sites.append(site)
        self._among = len(self._dependents)
        self._read |= _storages(site.read)
        self._written |= _storages(site.written)
        self._dependents |= dict.fromkeys(site.node.users)
        self._own |= dict.fromkeys(site.results())

    def passes(self, node: Node) -> bool:
        """Whether the run may go on beyond a node that is no call."""
        if node in self._dependents or node.op == "get_attr":
            return True
        if not _may_move(node):
            return False
        needed = [source for source in node.all_input_nodes if source in self._dependents]
        if needed:
            self._dependents[node] = None
        if _is_view(node) and needed == [node.args[0]] and needed[0] in self._own:
            self._own[node] = None
        elif not _is_view(node) and node.target is not operator.getitem:
            held = (node, *(_viewed(source) for source in needed if source in self._own))
            values = tree_leaves([one.meta.get("val") for one in held])
            self._moved_bytes += sum(_bytes_of(t) for t in values if isinstance(t, torch.Tensor))
        return self._moved_bytes <= _MOST_MOVED_BYTES

    def as_whole(self, graph: Graph) -> Run | None:
        outputs = tree_leaves(graph.output_node().args)
        updates = self._updates()
        copies = {node: node.args for node in graph.nodes if is_copy_back(node)}
        if {*copies.values()} != {(cache, node) for node, cache in updates.items()}:
            return None
        if len(copies) != len(self._written):  # The graph leaves that input as it was.
            return None
        known = {*copies, *updates, *self._own, *(site.node for site in self.sites)}
        others = (node for node in graph.nodes if node not in known and node.op != "output")
        if not all(map(_is_of_input, others)) or not all(node in self._own for node in outputs):
            return None
        if len(_storages(outputs)) < len(outputs):
            return None
        steps, _ = self._steps(outputs, _is_of_input)
        inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        return Run(inputs, steps, [node.name for node in outputs])

    def merge(self, graph: Graph) -> None:
        calls, last = {site.node for site in self.sites}, self.sites[-1].node
        results = [n for site in self.sites for n in site.results() if self._leaves(n, calls)]
        # An op that returned nothing would be of another kind.
        results = results or [self._result(graph, self.sites[-1])]
        written = [cache for site in self.sites for cache in site.written]
        places = {node: index for index, node in enumerate(results)}
        places |= {n: len(results) + written.index(cache) for n, cache in self._updates().items()}
        with graph.inserting_before(last):
            call = self._replay(graph, results, written)
            call.meta.update({key: last.meta[key] for key in PROVENANCE if key in last.meta})
            for node, index in places.items():
                new = graph.call_function(operator.getitem, (call, index))
                node.replace_all_uses_with(new, propagate_meta=True)
        for node in [*self._dependents][: self._among]:
            last.prepend(node)
        erase_if_dead(graph, [*(site.node for site in self.sites), *places, *self._own])

    def _replay(self, graph: Graph, results: list[Node], written: list[Node]) -> Node:
        # A window that moves over an input would need a new binding in each call.
        steps, inputs = self._steps(results, _is_static_view_of_input)
        read = [node for node in inputs if _is_tensor(node)]
        sizes = [node for node in inputs if not _is_tensor(node)]
        names = [node.name for node in (*read, *written, *sizes)]
        spec = Run(names, steps, [node.name for node in results]).spec
        op = direct_calls.replay_op(len(results), bool(written))
        values = [node.meta["val"] for node in (*results, *written)]
        if written:
            named = {"operands": read, "sizes": sizes, "spec": spec}
            named |= mutated_list("written", written)
            call = graph.call_function(auto_functionalized_v2, (op,), cast(Any, named))
        else:
            call = graph.call_function(op, (read, sizes, spec))
        call.meta["val"] = tuple(values) if written else values
        return call

    def _updates(self) -> dict[Node, Node]:
        return {node: cache for site in self.sites for node, cache in site.updates().items()}

    def _result(self, graph: Graph, site: _Site) -> Node:
        with graph.inserting_after(site.node):
            node = graph.call_function(operator.getitem, (site.node, 0))
        node.meta["val"], self._own[node] = site.node.meta["val"][0], None
        return node

    def _leaves(self, node: Node, calls: set[Node]) -> bool:
        """Whether anything but these calls reads it, or a view of it."""
        users = (user for user in node.users if user not in calls)
        return any(user not in self._own or self._leaves(user, calls) for user in users)

    def _steps(
        self, results: Sequence[Node], absorbs: Callable[[Node], bool]
    ) -> tuple[list[Call | View], list[Node]]:
        """And the nodes that they read from outside. It `absorbs` some views of inputs."""
        steps: list[Call | View] = []
        names: dict[Node, str] = {}
        inputs: list[Node] = []

        def name(node: Node) -> str:
            if node in names:
                return names[node]
            if _is_view(node) and (node in self._own or absorbs(node)):
                is_item = node.target is operator.getitem
                view, item = list[Any](node.args if is_item else (node, None))
                source, *arguments = list[Any](map_arg(view.args, name))
                steps.append(View([source], [node.name], view.target.__name__, arguments, item))
            else:
                inputs.append(node)
            return names.setdefault(node, node.name)

        for site in self.sites:
            reads = [*map(name, site.read), *(cache.name for cache in site.written)]
            makes = [f"{site.node.name}[{index}]" for index in range(site.fresh)]
            for node, index in site.results().items():
                names[node] = makes[index] = node.name
            steps.append(Call(reads, makes, site.pattern, site.spec))
        for node in results:
            name(node)
        return steps, inputs


def _may_move(node: Node) -> bool:
    if node.op != "call_function" or not is_pure(node):
        return False
    if isinstance(node.target, OpOverload):
        return node.target.namespace in ("aten", "prims")
    return getattr(node.target, "__module__", None) == "_operator"


def _is_view(node: Node) -> bool:
    """One that a replay can take. A `reshape` may be a copy, and a `select` may make a symbol."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node) or node.kwargs or node.meta.get("unbacked_bindings"):
        return False
    if node.target is operator.getitem:
        return _is_view(source)
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return False
    name, overload = target.__name__.split(".")
    if name not in _VIEWS.split() or overload == "dtype":
        return False
    return name != "reshape" or _can_view(source.meta["val"], node.meta["val"].shape)


def _can_view(source: torch.Tensor, shape: torch.Size) -> bool:
    """At the traced sizes. After a graft, the storages of the fake tensors no longer tell."""
    try:
        torch.empty_strided(hints(source.shape), hints(source.stride()), device="meta").view(
            hints(shape)
        )
    except (RuntimeError, TypeError, ValueError):
        return False
    return True


def _is_of_input(node: Node) -> bool:
    """Only an input's layout is fixed, so that what was traced as a view of it is one."""
    return node.op == "placeholder" or (_is_view(node) and _is_of_input(cast(Node, node.args[0])))


def _is_static_view_of_input(node: Node) -> bool:
    sources = node.all_input_nodes
    is_static = _is_view(node) and len(sources) == 1 and _is_static_view_of_input(sources[0])
    return is_static or node.op == "placeholder"


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta["val"], torch.Tensor)


def _storages(nodes: Sequence[Node]) -> set[object]:
    return {get_node_storage(_viewed(node)) for node in nodes}


def _viewed(node: Node) -> Node:
    """The tensor that it may be a view of."""
    op = node.args[0] if node.target is operator.getitem else node
    is_view = isinstance(op, Node) and getattr(op.target, "is_view", False)
    return _viewed(cast(Node, cast(Node, op).args[0])) if is_view else node


def _bytes_of(tensor: torch.Tensor) -> int:
    """A dynamic size could be any."""
    size = tensor.numel() * tensor.itemsize
    return size if isinstance(size, int) else _MOST_MOVED_BYTES + 1
