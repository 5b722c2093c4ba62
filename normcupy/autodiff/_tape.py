"""The record of a computation, and the reverse sweep over it. It knows no derivative."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# Takes a cotangent for each result, None where there is none, and gives one for each input.
Pullback = Callable[[list[Any]], Sequence[Any]]


def owner(array: Any) -> int:
    """The same for all views of one buffer."""
    return id(array if array.base is None else array.base)


class Node(NamedTuple):
    """A traced array's place on the tape. It does not keep the array alive."""

    number: int
    dtype: Any


class Tape:
    def __init__(self) -> None:
        self.open = True
        self.read_later: set[int] = set()  # the `owner` of each array that a pullback may read
        self._steps: list[tuple[Sequence[Node | None], Sequence[Node], Pullback]] = []
        self._count = 0

    def node(self, dtype: Any) -> Node:
        self._count += 1
        return Node(self._count, dtype)

    def record(
        self, inputs: Sequence[Node | None], results: Sequence[Node], back: Pullback
    ) -> None:
        self._steps.append((inputs, results, back))

    def sweep(self, seeds: Sequence[tuple[Node, Any]]) -> dict[Node, Any]:
        """The gradients of the nodes that no step made. It writes to no array."""
        gradients: dict[Node, Any] = {}

        def add(node: Node | None, gradient: Any) -> None:
            if node is not None and gradient is not None:
                total = gradients[node] + gradient if node in gradients else gradient
                gradients[node] = total.astype(node.dtype, copy=False)

        for seed in seeds:
            add(*seed)
        for inputs, results, back in reversed(self._steps):
            cotangents = [gradients.pop(result, None) for result in results]
            if any(cotangent is not None for cotangent in cotangents):
                for node, gradient in zip(inputs, back(cotangents), strict=True):
                    add(node, gradient)
        return gradients
