"""The paths along which autograd carries gradients through a graph."""

from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node

from normcupy.torch._rewrite.graph.calls import PRODUCTS, keywords, name_of
from normcupy.torch._rewrite.graph.effects import effect_of
from normcupy.torch._rewrite.graph.tensors import example, float_meta, meta, tensors_in

MOST_ALIASES = 3  # Each alias of a result has a cotangent of its own, which takes registers.
# This key in the `meta` of one of a call's results lists the arguments that it depends on.
SOURCES = "normcupy_sources"
# The gradients that these give their arguments are never their cotangent's memory.
_COMPUTE_GRADIENTS = (*PRODUCTS, "fused_group_norm", "group_norm", "softmax")


def may_need_gradient(node: Node) -> bool:
    found = float_meta(node)
    return found.requires_grad if found else any(t.requires_grad for t in tensors_in(example(node)))


def gradient_sources(node: Node) -> list[Node]:
    """The arguments that a node's gradient may go to."""
    if SOURCES in node.meta:
        return node.meta[SOURCES]
    name = name_of(node) or ""
    if (name == "to" or name.endswith("_as")) and node.args:  # The other tensor gets no gradient.
        return [each for each in node.args[:1] if isinstance(each, Node)]
    return node.all_input_nodes


def outputs_reached(graph: Graph) -> dict[Node, int]:
    """Gives each node a bit for each output whose gradient leads back to it. An update in place
    may lead to any output, so it counts as one more."""
    reached: dict[Node, int] = defaultdict(int)
    ends = [[each] for each in graph.output_node().all_input_nodes]
    ends += [node.all_input_nodes for node in graph.nodes if effect_of(node).writes]
    for place, nodes in enumerate(ends):
        for node in nodes:
            reached[node] |= may_need_gradient(node) << place
    for node in filter(may_need_gradient, reversed(graph.nodes)):
        for source in gradient_sources(node):
            reached[source] |= reached[node]
    return reached


def updates_a_gradients_path(graph: Graph) -> bool:
    """Whether an update in place makes a gradient path that no edge of the graph shows."""
    updates = (node for node in graph.nodes if effect_of(node).writes)
    return any(may_need_gradient(each) for node in updates for each in node.all_input_nodes)


def _rate_and_mode(node: Node) -> tuple[Any, Any]:
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | keywords(node)
    return given.get("p", 0.5), given.get("training", given.get("train", True))


def is_idle_dropout(node: Node) -> bool:
    """Whether it returns its very argument, though it is traced as a copy."""
    if name_of(node) != "dropout" or not node.args:
        return False
    rate, is_training = _rate_and_mode(node)
    return is_training is False or rate == 0


def _drops(node: Node) -> bool:
    rate, is_training = _rate_and_mode(node)
    return isinstance(rate, float) and rate > 0 and is_training is True


def consumes_cotangent(node: Node) -> bool:
    """Whether a node's backward pass only reads its cotangent, and hands that memory to nobody."""
    name = name_of(node)
    if name == "linear":  # A bias as large as the result would get the cotangent itself.
        bias = [*node.args[2:], keywords(node).get("bias")][0]
        has_rows = float_meta(node) is not None and meta(node).ndim > 1
        return bias is None or (has_rows and float_meta(bias) is not None and meta(bias).ndim == 1)
    return name in (*_COMPUTE_GRADIENTS, "keyed_dropout") or (name == "dropout" and _drops(node))
