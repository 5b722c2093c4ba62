"""Where our kernels beat what would run otherwise."""

from collections.abc import Callable, Sequence

from torch.fx import Node

from normcupy._formula import graph
from normcupy.torch._rewrite.fusion.dataflow import Dataflow, inputs_of
from normcupy.torch._rewrite.fusion.kernels import strides_in, transposed_axis
from normcupy.torch._rewrite.fusion.lowering import Piece
from normcupy.torch._rewrite.graph.calls import COPIES, SOFTMAXES, name_of
from normcupy.torch._rewrite.graph.sizes import all_same, hint, is_static, same
from normcupy.torch._rewrite.graph.tensors import float_meta, is_large, meta
from normcupy.torch._rewrite.ops.arithmetic import Arithmetic
from normcupy.torch._rewrite.ops.movement import MOVEMENT, SPLITS, Joined, Moved, Padded
from normcupy.torch._rewrite.ops.operations import Light, Operation, shares_memory, sources

Policy = Callable[[Dataflow, Node, Light, Sequence[Piece]], bool]

_FEW_TOKENS = 16
_FUSED_BY_INDUCTOR = ("where", "masked_fill", *SOFTMAXES, "maximum", "minimum", "erf")


def _steps(pieces: Sequence[Piece]) -> list[graph.Node]:
    return graph.in_order(piece.result for piece in pieces)


def _activates(pieces: Sequence[Piece]) -> bool:
    return any(step.op == "activate" for step in _steps(pieces))


def _grows(node: Node, operation: Operation) -> bool:
    """Whether the node appends a few tokens to a cache. Each call would then need a new plan."""
    if not isinstance(operation, Joined) or is_static(meta(node).shape[operation.axis]):
        return False
    lengths = [meta(each).shape[operation.axis] for each in operation.sources]
    return any(is_static(length) and length <= _FEW_TOKENS for length in lengths)


def _is_slow_alone(node: Node, operation: Operation, pieces: Sequence[Piece]) -> bool:
    """Whether torch runs this one op slowly. Its kernels reach full memory bandwidth only for dense
    tensors of one shape and layout."""
    if isinstance(operation, Arithmetic):
        own, given = meta(node), map(meta, sources(operation))
        is_uniform = all(all_same(e.shape, own.shape) and e.is_dense for e in given)
        return not operation.is_copy and (_activates(pieces) or not is_uniform)
    return isinstance(operation, Joined | Padded) or getattr(operation, "repeats", False)


def _copies_slowly(flow: Dataflow, root: Node, pieces: Sequence[Piece]) -> bool:
    """Whether torch would run this copy slowly. It moves one element at a time where layouts
    differ."""
    own, (piece, *others) = meta(root), pieces
    if others or own.requires_grad:
        return False
    if transposed_axis(piece, own, flow.layout) is not None:
        return True
    (source, index), *more = piece.loads.values()
    ours = strides_in(piece, piece.box.at, own)
    theirs = strides_in(piece, index, flow.layout(source))
    shares_rows = 1 in ours and theirs[ours.index(1)] == 1
    # Tracing may be wrong about the layout of attention's result, and the copy then be none.
    is_certain = "attention" not in (name_of(source) or "") or not same(own.size, meta(source).size)
    return not more and shares_rows and ours != theirs and is_certain


def _is_dense_already(flow: Dataflow, root: Node, piece: Piece) -> bool:
    """Whether the root is a `contiguous` with nothing to do, because a region has already made its
    source in that layout."""
    own = strides_in(piece, piece.box.at, meta(root))
    loads = (strides_in(piece, index, flow.layout(node)) for node, index in piece.loads.values())
    return name_of(root) == "contiguous" and flow.are_strides_unobserved(root) and [*loads] == [own]


def beats_eager(flow: Dataflow, root: Node, light: Light, pieces: Sequence[Piece]) -> bool:
    working = {n: op for n, op in light.items() if not shares_memory(n, op)}
    computes = any(isinstance(op, Arithmetic) and not op.is_copy for op in working.values())
    if any(_grows(*each) for each in working.items()):
        return False
    # torch would cast it for each reader, and cast and add each reader's gradient.
    is_shared_cast = name_of(root) == "autocast" and len(flow.readers[root]) > 1
    saves_kernels = is_shared_cast and meta(root).requires_grad
    if not (computes or saves_kernels or all(map(is_static, meta(root).shape))):
        return False
    # torch saves a softmax's result, which its reader saves anyway. We would save its input too.
    saves_more = name_of(root) == "softmax" and meta(root).requires_grad
    if name_of(root) in SOFTMAXES and (saves_more or len(working) == 1):
        return False
    if len(working) > 1 or any(piece.row or piece.counters for piece in pieces):
        return True
    if _is_dense_already(flow, root, pieces[0]):
        return False
    repeats = any(isinstance(op, Moved) and op.repeats for op in light.values())
    # torch's op would pass an input's changed layout on to its result.
    has_changed_layout = any(each in flow.changed_layouts for each in inputs_of(light))
    gains = repeats or has_changed_layout or _is_slow_alone(root, light[root], pieces)
    gains = gains or _copies_slowly(flow, root, pieces)
    return (gains or is_shared_cast) and is_large(meta(root))


def _inductor_would_fuse(flow: Dataflow, node: Node, onward: Callable[[Node], list[Node]]) -> bool:
    """Whether, past any views, there is a large op here that Inductor can fuse and we cannot."""
    if flow.is_view(node) or name_of(node) in (*MOVEMENT, *SPLITS, *COPIES):
        is_idle = name_of(node) != "dropout" or node in flow.light
        return not is_idle or any(_inductor_would_fuse(flow, n, onward) for n in onward(node))
    own = float_meta(node)
    return own is not None and is_large(own) and name_of(node) in _FUSED_BY_INDUCTOR


def beats_inductor(flow: Dataflow, root: Node, light: Light, pieces: Sequence[Piece]) -> bool:
    """Whether our kernels would run the region faster than Inductor's. Inductor reaches full memory
    bandwidth on elementwise forward passes, and joins small kernels that we would not. But its
    backward passes read their inputs again for each parameter's gradient."""
    own, inputs = meta(root), inputs_of(light)
    sums = any(n.requires_grad and hint(n.size) < hint(own.size) for n in map(meta, inputs))
    is_hard = any(piece.row or piece.pair is not None for piece in pieces)
    is_hard |= own.requires_grad and (sums or _activates(pieces))
    before = (_inductor_would_fuse(flow, n, lambda n: n.all_input_nodes[:1]) for n in inputs)
    after = (_inductor_would_fuse(flow, n, flow.readers.__getitem__) for n in flow.readers[root])
    return (
        is_hard
        and is_large(own)
        and not (any(before) or any(after))
        and beats_eager(flow, root, light, pieces)
    )
