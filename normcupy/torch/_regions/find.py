"""Tries each family's patterns on each node, and keeps those that can be cut out of the graph."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from normcupy.torch._regions import gated, group_norm, l2_norm, row_norm
from normcupy.torch._regions.nodes import (
    call_module,
    cast_of,
    is_number,
    mutates,
    name_of,
    parse,
    reads,
)
from normcupy.torch._regions.region import Pattern, Region, Step

# These have the dtype of their first argument, whatever the others' are.
_FOLLOW_FIRST = ("layer_norm", "rms_norm", "group_norm", "add_bias", "reshape", "getitem", "chunk")
# These cost little, so they may stay for the sake of a user outside the region.
_VIEWS = ("getitem", "chunk", "reshape")
_ARITHMETIC = ("add", "sub", "mul", "div", "conv2d")


class Match(NamedTuple):
    """`region(*operands)` gives the value of `root`, and then nothing needs `replaced`."""

    root: Node
    replaced: Sequence[Node]  # in the graph's order, with the root last
    operands: Sequence[Any]
    region: Region
    description: str


def _inside(root: Node, pattern: Pattern) -> list[Node]:
    """The nodes that lead from the pattern's tensors to its root."""
    found: set[Node] = set()
    pending: list[Any] = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, Node) and node not in found and node not in pattern.tensors:
            found.add(node)
            if cast_of(node) or name_of(node) in _VIEWS:
                pending.append(node.args[0])
            elif norm := parse(node, "layer_norm") or parse(node, "rms_norm"):
                pending += [norm[0], *norm[2:]]
            else:
                pending += node.all_input_nodes
    return [node for node in root.graph.nodes if node in found]


def _unneeded(root: Node, inside: Collection[Node]) -> list[Node]:
    """Those that only the root needs, and the reads of their dtypes."""
    gone = [root]
    for node in reversed(list(itertools.takewhile(lambda n: n is not root, root.graph.nodes))):
        if (node in inside or reads(node, "dtype")) and node.users and set(node.users) <= set(gone):
            gone.append(node)
    return gone[::-1]


def _aliases(node: Node) -> set[Node]:
    """The nodes whose memory its value may share. A module is trusted to return its own."""
    if node.target is call_module or name_of(node) in _ARITHMETIC:
        return {node}
    return {node}.union(*map(_aliases, node.all_input_nodes[:1]))


def _can_wait(replaced: Sequence[Node], tensors: Sequence[Node]) -> bool:
    """Whether the tensors are unchanged by the time of the root, where the fused op reads them, and
    after it, since that op's backward pass reads them too."""
    memory = set().union(*map(_aliases, tensors))
    node = next(each for each in replaced if name_of(each) != "getattr")
    while node is not replaced[-1].next:
        if mutates(node):
            # An activation may work in place on a module's result that nothing else reads.
            target: Any = node.args[0]
            if node not in replaced or len(target.users) > 1 or not _is_fresh(target, replaced):
                return False
        handed_over = node.all_input_nodes if node.target is call_module else ()
        if any(memory & _aliases(each) for each in handed_over):
            return False
        node = node.next
    later = itertools.dropwhile(lambda each: each is not node, node.graph.nodes)
    written = (each.all_input_nodes for each in later if mutates(each))
    return not any(memory & _aliases(each) for each in itertools.chain(*written))


def _is_fresh(node: Node, replaced: Sequence[Node]) -> bool:
    computed = node.target is call_module or name_of(node) in (*_ARITHMETIC, "group_norm")
    return computed and (node in replaced or node.target is call_module)


def _cut_out(root: Node, pattern: Pattern, taken: Collection[Node]) -> Match | None:
    inside = _inside(root, pattern)
    replaced = _unneeded(root, inside)
    tensors = [each for each in pattern.tensors if each is not None]
    stays = [node for node in inside if node not in replaced]
    if (
        not all(isinstance(each, Node) for each in tensors)
        or any(node in taken for node in replaced)
        or not all(cast_of(node) or name_of(node) in _VIEWS for node in stays)
        or not _can_wait(replaced, tensors)
    ):
        return None

    casts = {node: cast[1] for node in inside if (cast := cast_of(node))}
    likes = [like for like in casts.values() if isinstance(like, Node)]
    others = [like for like in dict.fromkeys(likes) if like not in (*inside, *tensors)]
    operands = [*pattern.tensors, *pattern.sizes, *others]
    values = [*pattern.tensors, *[None] * len(pattern.sizes), *others, *inside]
    numbers = {node: number for number, node in enumerate(values) if node is not None}
    steps = [_step(node, casts.get(node), numbers) for node in inside]
    region = Region(pattern.fused(numbers), steps, (len(pattern.tensors), len(pattern.sizes)))
    return Match(root, replaced, operands, region, region.describe(len(operands)))


def _step(node: Node, cast_to: Any, numbers: dict[Node, int]) -> Step:
    inputs = tuple(numbers[each] for each in node.all_input_nodes if each in numbers)
    if isinstance(cast_to, Node):
        return Step("cast", (inputs[0], numbers[cast_to]))
    if cast_to is not None:
        return Step("cast", inputs[:1], cast_to)
    name = str(name_of(node))
    if name in _FOLLOW_FIRST:
        return Step(name, (numbers[parse(node, name)[0]],))
    if name == "square":  # as torch computes it, which matters under autocast
        name = "pow"
    elif name == "div" and not isinstance(node.args[0], Node):
        name = "reciprocal"
    return Step(name, inputs)


def _divided(x: Any, one: float) -> Any:
    return x if type(x) is torch.Tensor and x.is_floating_point() else x / one


def _spare_division(last: Node) -> None:
    """ResNet blocks end by dividing their sum by a setting that is nearly always 1."""
    if not (arguments := parse(last, "div")):
        return
    x, divisor = arguments
    if is_number(divisor) and divisor == 1 and parse(x, "add") and len(x.users) == 1:
        last.op, last.target, last.args, last.kwargs = "call_function", _divided, (x, divisor), {}


def find_regions(graph: Graph) -> list[Match]:
    """In the graph's order. It may split a node in two, so that a region can take one half."""
    group_norm.split_convolution_biases(graph)
    group_norm.hide_layouts_behind_convolutions(graph)
    matches: list[Match] = []
    taken: set[Node] = set()
    for root in reversed(graph.nodes):  # a region's last node offers the most
        families = (group_norm, row_norm, l2_norm, gated) if root not in taken else ()
        for pattern in itertools.chain.from_iterable(each.patterns(root) for each in families):
            if match := _cut_out(root, pattern, taken):
                matches.append(match)
                taken.update(match.replaced)
                break
    if (last := graph.output_node().prev) not in taken:
        _spare_division(last)
    return matches[::-1]
