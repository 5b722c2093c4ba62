"""Who reads what in a graph, and what has yet to run as the graph is walked."""

from collections import defaultdict
from collections.abc import Collection

from torch.fx import Graph, Node

from normcupy.torch._rewrite.graph.aliases import Aliases
from normcupy.torch._rewrite.graph.calls import CONVOLUTIONS, SOFTMAXES, located, name_of
from normcupy.torch._rewrite.graph.gradient_paths import may_need_gradient, outputs_reached
from normcupy.torch._rewrite.graph.tensors import TensorMeta, float_meta, meta
from normcupy.torch._rewrite.ops.layouts import certain_layouts
from normcupy.torch._rewrite.ops.movement import SPLITS
from normcupy.torch._rewrite.ops.operations import (
    Light,
    Operation,
    light_nodes,
    shares_memory,
    sources,
)

IGNORE_LAYOUTS = ("linear", "linear_gelu", "linear_layers")


def takes_any_layout(node: Node) -> bool:
    """Whether a heavy node's first argument may have any strides."""
    names = (*IGNORE_LAYOUTS, "fused_group_norm", *CONVOLUTIONS)
    return name_of(node) in names and len(node.args) > 1 and float_meta(node) is not None


def inputs_of(cone: Light) -> list[Node]:
    return [*dict.fromkeys(s for op in cone.values() for s in sources(op) if s not in cone)]


class Dataflow:
    def __init__(self, graph: Graph, under_aot_autograd: bool) -> None:
        self.aliases, self.left = Aliases(graph), list[str]()
        light = light_nodes(graph)
        if under_aot_autograd:  # Inductor fuses a softmax with masks, which we cannot read.
            light = {node: op for node, op in light.items() if name_of(node) not in SOFTMAXES}
        self.light = {node: op for node, op in light.items() if self._can_wait(node, op)}
        for node in graph.nodes:
            if name_of(node) == "dropout" and float_meta(node) and node not in light:
                self.left.append(located(node, "it draws random numbers"))
        self.splits = {  # Their parts read the source directly.
            node
            for node in graph.nodes
            if name_of(node) in SPLITS and node.users and all(n in self.light for n in node.users)
        }
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in (node for node in graph.nodes if node not in self.splits):
            read = sources(self.light[node]) if node in self.light else node.all_input_nodes
            for source in dict.fromkeys(read):
                self.readers[source].append(node)
        self._outputs = (
            defaultdict[Node, int](int) if under_aot_autograd else outputs_reached(graph)
        )
        self.under_aot_autograd = under_aot_autograd
        # A compiler gives each tensor its traced strides, so nothing is a guess under one.
        self.guessed = (
            set() if under_aot_autograd else self._guessed(graph, certain_layouts(graph, light))
        )
        self.now: Node = next(iter(graph.nodes))
        self.made: set[Node] = set()
        self.passed: set[Node] = set()  # the inputs that a region has saved and passed on
        # A tensor that may have been made without the model's strides has its expected layout here.
        self.changed_layouts: dict[Node, TensorMeta] = {}

    def _can_wait(self, node: Node, operation: Operation) -> bool:
        """Whether the node can be put off. What it reads must stay as it is, for a later kernel and
        for its backward pass."""
        if not any(self.aliases.is_written(each, node) for each in sources(operation)):
            return True
        if not shares_memory(node, operation):
            self.left.append(located(node, "what it reads may be updated in place later"))
        return False

    def _guessed(self, graph: Graph, certain: Collection[Node]) -> set[Node]:
        """The nodes whose traced strides may be wrong, where that could be seen."""
        guessed: set[Node] = set()
        for node in (each for each in reversed(graph.nodes) if each not in certain):
            for reader in self.readers[node]:
                passes_on = reader in self.light or takes_any_layout(reader)
                if name_of(reader) not in IGNORE_LAYOUTS and (reader in guessed or not passes_on):
                    guessed.add(node)
        return guessed

    def layout(self, node: Node) -> TensorMeta:
        return self.changed_layouts.get(node) or meta(node)

    def is_view(self, node: Node) -> bool:
        return node in self.light and shares_memory(node, self.light[node])

    def cone(self, root: Node, stops: Collection[Node] = ()) -> Light:
        """The light nodes behind the root that have not run, in the graph's order."""
        found, pending = set(), [root]
        while pending:
            node = pending.pop()
            if node in self.light and not (node in found or node in self.made or node in stops):
                found.add(node)
                pending += sources(self.light[node])
        return {node: self.light[node] for node in sorted(found)}

    def is_needed(self, node: Node, cone: Collection[Node] = ()) -> bool:
        """Whether anything will read the node once the cone has run."""
        pending, seen = [node], {node}
        while pending:
            for reader in self.readers[pending.pop()]:
                if reader not in cone and reader not in self.made and reader not in seen:
                    if reader >= self.now:
                        return True
                    seen.add(reader)
                    pending.append(reader)
        return False

    def later_readers(self, node: Node, cone: Collection[Node]) -> list[Node]:
        waiting = (r for r in self.readers[node] if r not in cone and r not in self.made)
        return [each for each in waiting if each >= self.now or self.is_needed(each, cone)]

    def backward_also_reaches(self, node: Node, other: Node) -> bool:
        """Whether any backward pass that reaches the node reaches the other too. If not, an
        autograd node that served both would be run twice."""
        return not meta(node).requires_grad or not self._outputs[node] & ~self._outputs[other]

    def escapes(self, node: Node) -> bool:
        """Whether the caller gets the node's tensor, or a view of it, and can ask autograd about
        it."""
        return (
            not self.under_aot_autograd
            and may_need_gradient(node)
            and self.aliases.is_returned(node)
        )

    def are_strides_unobserved(self, node: Node) -> bool:
        """Whether no reader needs the node's tensor to have the model's strides."""
        return not (self.aliases.is_written(node) or node in self.guessed) and all(
            self.are_strides_unobserved(reader)
            if self.is_view(reader)
            else reader in self.light or takes_any_layout(reader)
            for reader in self.readers[node]
        )
