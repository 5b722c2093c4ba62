"""Which nodes may share memory, and which of that memory is written, given or returned."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from normcupy._frameworks.torch.private import graphs
from normcupy.torch._rewrite.graph.calls import aten_tags, located, spelling_of
from normcupy.torch._rewrite.graph.effects import effect_of
from normcupy.torch._rewrite.graph.tensors import example, float_meta, is_plain, tensors_in

_AUTOGRAD_METHODS = ("requires_grad_", "detach_", "register_hook", "retain_grad", "backward")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, graphs.FakeTensor)


def _changes_metadata(node: Node) -> bool:
    """Whether a node changes a tensor's shape or autograd state in place. Dynamo records a tensor's
    metadata only once, so the record would be wrong before such a node."""
    name = spelling_of(node)
    is_view = name.endswith("_") and name[0] != "_" and torch.Tag.inplace_view in aten_tags(name)
    has_out = node.kwargs.get("out") is not None
    return is_view or has_out or name in (*_AUTOGRAD_METHODS, "setattr", graphs.SET_DATA)


def why_left(graph: Graph) -> str | None:
    """Says why none of this graph can be rewritten, if that is so."""
    for node in graph.nodes:
        home = getattr(node.target, "__module__", None) or ""
        if node.op.startswith("call") and _changes_metadata(node):
            return located(node, "it changes a tensor's shape or autograd state in place")
        is_transform = "functorch" in home and not isinstance(node.target, graphs.OperatorBase)
        is_forward_mode = node.op.startswith("call") and "_dual" in str(node.target)
        if is_transform or is_forward_mode or "forward_ad" in home:
            return located(node, "it uses torch.func or forward mode")
        argument = node.meta.get("grapharg")
        is_tensor = argument and argument.is_tensor and is_plain(example(node))
        if is_tensor and (kind := type(argument.example)) not in _PLAIN_TYPES:
            return f"a {kind.__name__}: it is a tensor subclass that we do not know"
    return None


def storages_of(node: Node) -> set[Any]:
    if own := float_meta(node):
        return {own.storage}
    return {each.untyped_storage() for each in tensors_in(example(node)) if is_plain(each)}


class Aliases:
    """Two nodes may share memory if the allow-list says so, or if their fake tensors do.

    The graph's inputs may share memory too, even if they did not when it was traced. No answer here
    covers that, so nothing that reads an input may move past a write to another.
    """

    def __init__(self, graph: Graph) -> None:
        self._roots: dict[Node, frozenset[Any]] = {}
        self._holders: dict[Any, list[Node]] = defaultdict(list)
        self._last_write: dict[Any, Node] = {}
        self._given: set[Any] = set()
        for node in graph.nodes:
            for root in self._roots_of(node):
                self._holders[root].append(node)
            for target in effect_of(node).writes:
                self._last_write |= dict.fromkeys(self._roots_of(target), node)
            if node.op in ("placeholder", "get_attr"):
                self._given |= self._roots_of(node)
        self._returned = set[Any]().union(*map(self._roots_of, graph.output_node().all_input_nodes))

    def _roots_of(self, node: Node) -> frozenset[Any]:
        """The storages that a node's tensors may lie in."""
        if node not in self._roots:
            is_number = isinstance(example(node), int | float | torch.SymInt | torch.SymFloat)
            shared = () if is_number else effect_of(node).aliases
            roots = frozenset[Any]().union(*map(self._roots_of, shared))
            # A pass may give a node's metadata new storage, which a split's fake parts would lack.
            self._roots[node] = (
                roots | storages_of(node) if float_meta(node) or not roots else roots
            )
        return self._roots[node]

    def sharers(self, node: Node) -> list[Node]:
        """The nodes that may share this one's memory, itself included, in the graph's order."""
        return sorted({each for root in self._roots_of(node) for each in self._holders[root]})

    def is_given(self, node: Node) -> bool:
        return not self._given.isdisjoint(self._roots_of(node))

    def _inputs_sharing(self, node: Node) -> list[Node]:
        return [each for each in self.sharers(node) if each.op == "placeholder"]

    def is_parameter(self, node: Node) -> bool:
        inputs = self._inputs_sharing(node)
        return bool(inputs) and all(isinstance(example(n), torch.nn.Parameter) for n in inputs)

    def is_buffer(self, node: Node) -> bool:
        """Dynamo marks a module's buffers, as it does its parameters, as static inputs."""
        is_static = any(map(graphs.is_static_input, self._inputs_sharing(node)))
        return is_static and not self.is_parameter(node)

    def is_returned(self, node: Node) -> bool:
        return not self._returned.isdisjoint(self._roots_of(node))

    def is_exposed(self, node: Node) -> bool:
        """Whether the caller may hold the node's memory."""
        return self.is_given(node) or self.is_returned(node)

    def is_written(self, node: Node, after: Node | None = None) -> bool:
        """Whether the node's memory may be updated later than `after`, which defaults to the
        node."""
        writes = filter(None, map(self._last_write.get, self._roots_of(node)))
        return any(write > (after or node) for write in writes)

    def is_ever_written(self, node: Node) -> bool:
        return not self._last_write.keys().isdisjoint(self._roots_of(node))
