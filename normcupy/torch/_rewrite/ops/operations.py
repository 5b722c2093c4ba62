"""Decides which nodes are light: those whose work a kernel of ours can take over."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Graph, Node, map_arg

from normcupy.torch._rewrite.graph.calls import COPIES, keywords, name_of
from normcupy.torch._rewrite.graph.effects import effect_of, holds_tensor
from normcupy.torch._rewrite.graph.tensors import TensorMeta, example, float_meta, meta
from normcupy.torch._rewrite.ops.arithmetic import ARITHMETIC, Arithmetic, copy
from normcupy.torch._rewrite.ops.layouts import is_mispredicted
from normcupy.torch._rewrite.ops.movement import (
    MOVEMENT,
    SPLITS,
    ComplexProduct,
    Joined,
    Moved,
    Padded,
    narrowed,
)

Operation = Arithmetic | Moved | Joined | Padded | ComplexProduct
Light = Mapping[Node, Operation]
# This key in a node's `meta` gives, for each symbolic float that it takes, a tensor of that value.
HELD_NUMBERS = "normcupy_held_numbers"


def sources(operation: Operation) -> list[Node]:
    """The nodes whose elements an operation reads."""
    if isinstance(operation, Arithmetic):
        return [each for each in operation.operands if isinstance(each, Node)]
    return [operation.source] if isinstance(operation, Moved | Padded) else [*operation.sources]


def _part_of_split(result: TensorMeta, split: Node, place: int) -> Moved | None:
    def dim(input: Any, *rest: Any, dim: Any = 0, **_: Any) -> Any:
        return rest[-1] if len(rest) == 2 - (name_of(split) == "unbind") else dim

    if not split.args or not float_meta(split.args[0]):
        return None
    axis, parts = dim(*split.args, **keywords(split)), example(split)
    earlier = parts[: place % len(parts)]
    start = len(earlier) if name_of(split) == "unbind" else sum(p.shape[axis] for p in earlier)
    return narrowed(result, split.args[0], axis, start)


def _read(node: Node, name: str, result: TensorMeta) -> Any:
    first: Any = node.args[0] if node.args else None
    if name == "getitem" and name_of(first) in SPLITS:
        return _part_of_split(result, first, node.args[1])  # type: ignore[arg-type]
    if name in ARITHMETIC:
        if not all(map(float_meta, filter(holds_tensor, node.all_input_nodes))):
            return None
        held = node.meta.get(HELD_NUMBERS, {})
        args = map_arg(node.args, lambda each: held.get(each, each))
        return ARITHMETIC[name](*args, **keywords(node))
    if name not in ("cat", "stack") and not float_meta(first):
        return None
    if name in (*COPIES, "autocast"):
        return copy(first, result)
    return MOVEMENT[name](result, *node.args, **keywords(node)) if name in MOVEMENT else None


def shares_memory(node: Node, operation: Operation) -> bool:
    storages = (meta(each).storage for each in sources(operation))
    return name_of(node) == "dropout" or any(each is meta(node).storage for each in storages)


def operation_of(node: Node) -> Operation | None:
    result, name = float_meta(node), name_of(node)
    if not result or not name or effect_of(node).writes:
        return None
    try:
        found = _read(node, name, result)
    except TypeError:  # The call has an argument that we do not know.
        return None
    if found is None or not (result.is_dense or shares_memory(node, found)):
        return None
    given = [meta(each) for each in sources(found)]
    # A kernel computes in one dtype, which is float64 only if it reads or writes that.
    are_alike = all(
        each.device == result.device and (each.dtype == "float64") == (result.dtype == "float64")
        for each in given
    )
    # Our kernels sum gradients over many rows, and not over a few repeats of a large tensor.
    sums_repeats = isinstance(found, Moved) and found.repeats and result.requires_grad
    drops_gradient = not result.requires_grad and any(each.requires_grad for each in given)
    is_view = shares_memory(node, found)
    if not given or not are_alike or sums_repeats or (drops_gradient and is_view):
        return None
    return found


def light_nodes(graph: Graph) -> dict[Node, Operation]:
    """Gives each light node's operation. An op whose result would not have its traced strides is
    left to torch."""
    light = {}
    for node in graph.nodes:
        if operation := operation_of(node):
            operands = [each for each in sources(operation) if each in node.all_input_nodes]
            if not is_mispredicted(node, operands, isinstance(operation, Arithmetic)):
                light[node] = operation
    return light
