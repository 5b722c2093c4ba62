"""What is known of each node's tensor while a graph is rewritten."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from normcupy._base.dtypes import FLOATS, ITEMSIZE, dtype_name
from normcupy._base.layout import Shape, dense_strides
from normcupy._frameworks.torch.private.graphs import FakeTensor
from normcupy.torch._rewrite.graph import sizes
from normcupy.torch._rewrite.graph.sizes import Size

_KEY = "normcupy"
_LARGE = 1 << 18  # Below this many elements, a kernel's time is mostly that of its launch.


def is_dense_in(shape: Sequence[Size], strides: Sequence[Size], order: Shape | None = None) -> bool:
    """Whether these strides are dense in this order of axes, which defaults to row-major."""
    axes = zip(shape, strides, dense_strides(tuple(shape), order), strict=True)
    return all(sizes.same(n, 1) or sizes.same(own, dense) for n, own, dense in axes)


class TensorMeta(NamedTuple):
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]  # those that the model's own code gives it
    dtype: str
    device: torch.device
    requires_grad: bool
    storage: object  # the same object for tensors that share memory

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest. Ties are broken so that a dense tensor in this order
        has the same strides, even on axes of length 1."""
        shape, strides = self.hinted()
        return tuple(sorted(range(self.ndim), key=lambda a: (-strides[a], shape[a] == 1)))

    def is_in_order(self, order: Shape) -> bool:
        """Whether it is dense, with its axes in this order."""
        return is_dense_in(self.shape, self.strides, order)

    def hinted(self) -> tuple[Shape, Shape]:
        """Its shape and strides in the call that was traced."""
        return tuple(map(sizes.hint, self.shape)), tuple(map(sizes.hint, self.strides))

    @property
    def is_dense(self) -> bool:
        return self.is_in_order(self.order)

    @property
    def is_row_major(self) -> bool:
        return is_dense_in(self.shape, self.strides)

    @property
    def long_axes(self) -> Shape:
        """The axes that are longer than 1, from slowest to fastest."""
        return tuple(axis for axis in self.order if not sizes.same(self.shape[axis], 1))

    @property
    def is_channels_last(self) -> bool:
        if self.ndim not in (4, 5):
            return False
        spread = any(sizes.hint(n) > 1 for n in self.shape[2:])
        return spread and sizes.hint(self.shape[1]) > 1 and sizes.hint(self.strides[1]) == 1

    def in_order(self, order: Shape) -> "TensorMeta":
        return self._replace(strides=dense_strides(self.shape, order))

    def fresh(self, **changes: Any) -> "TensorMeta":
        """Gives the metadata of a like tensor that has memory of its own."""
        return self._replace(storage=object(), **changes)


def holds(a: TensorMeta, b: TensorMeta) -> bool:
    """Whether a's dtype holds every value of b's."""
    return a.dtype == b.dtype or ITEMSIZE[a.dtype] > ITEMSIZE[b.dtype]


def is_large_count(elements: int) -> bool:
    return elements >= _LARGE


def is_large(own: TensorMeta) -> bool:
    return is_large_count(sizes.hint(own.size))


def channels_last(ndim: int) -> Shape:
    return (0, *range(2, ndim), 1)


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def symbols_of(graph: Graph) -> dict[Any, Node]:
    """Maps each symbolic size to its node. Dynamo passes each one as an input."""
    inputs = graph.find_nodes(op="placeholder")
    return {example(n).node.expr: n for n in inputs if isinstance(example(n), torch.SymInt)}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from tensors_in(each)


def is_plain(value: Any) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def meta_of_fake(fake: Any) -> TensorMeta | None:
    if not is_plain(fake) or fake.device.type not in ("cpu", "cuda"):
        return None
    if dtype_name(fake.dtype) not in FLOATS or fake.is_neg():
        return None
    shape, strides = (tuple(map(sizes.simplified, each)) for each in (fake.shape, fake.stride()))
    if not all(
        sizes.hint(n) and sizes.known(n > 0) and sizes.can_evaluate(sizes.expression(n))
        for n in shape
    ):
        return None
    if any(sizes.hint(stride) is None for stride in strides):
        return None
    dtype = dtype_name(fake.dtype)
    return TensorMeta(
        shape, strides, dtype, fake.device, fake.requires_grad, fake.untyped_storage()
    )


def float_meta(node: Any) -> TensorMeta | None:
    """Gives a node's tensor metadata. It is None unless the node is a plain float tensor that is
    not empty, with sizes that do not depend on data."""
    if not isinstance(node, Node):
        return None
    if _KEY not in node.meta:
        node.meta[_KEY] = meta_of_fake(example(node))
    return node.meta[_KEY]


def shape_of(node: Any) -> Sequence[Size]:
    """Gives any tensor's shape. A node that a pass inserted may have only a `TensorMeta`, and an
    integer tensor has only a fake tensor."""
    return (float_meta(node) or example(node)).shape


def meta(node: Any) -> TensorMeta:
    """Gives the metadata of a node that is known to be a float tensor."""
    found = float_meta(node)
    assert found is not None
    return found


def set_meta(node: Node, description: TensorMeta | None) -> Node:
    node.meta[_KEY] = description
    return node
