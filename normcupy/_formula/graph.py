"""The graph of a formula, and the functions that build one."""

import enum
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple


class Varies(enum.IntEnum):
    NEVER = 0
    BY_ROW = 1
    BY_ELEMENT = 2

    @property
    def is_by_element(self) -> bool:
        return self == Varies.BY_ELEMENT


class Pairing(NamedTuple):
    """How a flattened row's columns pair up. A column's channel is `column % period`. The channels
    below `span` come in runs of `distance`, and each even run pairs with the next. The others are
    their own partners."""

    distance: int
    span: int
    period: int


class Rotation(NamedTuple):
    """How RoPE pairs the last axis, before its length is known."""

    interleaved: bool = False
    rotary_dim: int | None = None

    def pairing(self, width: int) -> Pairing:
        span = self.rotary_dim or width
        if span % 2 or span > width:
            raise ValueError(
                f"cannot rotate {span} of the last axis's {width} channels; rotary_dim must be "
                "even, and no more than that axis"
            )
        return Pairing(1 if self.interleaved else max(int(span) // 2, 1), int(span), int(width))


class Binding(NamedTuple):
    """What a step may need to know of one call's shapes."""

    count: Any  # how many elements of a row the step's first input has
    # A kernel sees each of those this many times, if the input broadcasts along a part of the row.
    copies: Any
    last_axis: Any  # the length of the whole shape's
    number: Callable[[float], "Node"]  # This makes a number that is passed at launch.


class Primitive(NamedTuple):
    """All that the package knows of one kind of node. `primitives.py` has a row for each."""

    # This format string takes the inputs' CUDA. Kernels print reductions and partners separately.
    cuda: str | None = None
    # This takes a `Library`, the inputs' values and the node's detail if it has one.
    evaluate: Callable[..., Any] | None = None
    # This takes the node and its cotangent, and gives the first inputs' cotangents. None is zero.
    vjp: Callable[["Node", "Node"], tuple["Node | None", ...]] | None = None
    # A primitive that exists for the sake of its vjp is lowered to a node with the same value.
    lower: Callable[["Node"], "Node"] | None = None
    # This gives the node that takes its place once a call's shapes are known.
    bind: Callable[["Node", Binding], "Node"] | None = None
    # The vjp multiplies by no array, so it needs no guard against 0 * inf.
    passes_zero: bool = False

    # A formula's text may give it these counts of inputs. With none, it cannot appear there.
    text_inputs: tuple[int, ...] = ()
    # These words may follow its name in the text, and each stands for a detail.
    text_words: Mapping[str, Any] = {"": None}
    integer_inputs: tuple[int, ...] = ()  # The inputs at these places are integers of any dtype.
    sign: str | None = None  # A listing writes this between its two inputs.

    # A reduction has one value for each row. This is a format string for its CUDA reducer's type.
    reducer: str | None = None
    is_record: bool = False  # The reducer gives several numbers, and a node picks each field.
    averages: bool = False  # The reducer's result is divided by the row's width.
    state_numbers: int = 1  # how many numbers the reducer passes between threads
    # A step that lowers to reductions gives the values that each row saves for the backward pass.
    saves: Callable[["Node"], Iterable["Node"]] | None = None
    by_row: bool = False  # It has one value for each row, though it is no reduction itself.
    needs_place: bool = False  # Its CUDA asks which element of the row the thread is at.
    pairs: bool = False  # Its detail is a `Pairing`.
    by_element: bool = False  # It varies by element even if no input does.
    is_special: bool = False  # It takes many instructions, so a compiler keeps its value.
    is_condition: bool = False
    is_integer: bool = False  # Its values are integers of the dtype that is its detail.
    takes_number: bool = False  # Its second input, if it has one, must not depend on an array.

    @property
    def reduces(self) -> bool:
        return self.reducer is not None

    @property
    def reads_row(self) -> bool:
        return self.reduces or self.saves is not None

    @property
    def is_by_row(self) -> bool:
        return self.reduces or self.by_row


PRIMITIVES: dict[str, Primitive] = {}


class Node:
    """One value. Equal nodes are the same object, so `is` and `==` compare whole subgraphs."""

    __slots__ = ("__weakref__", "detail", "inputs", "op", "varies")
    op: str  # a key of `PRIMITIVES`
    inputs: tuple["Node", ...]
    detail: Any  # a leaf's name or value, or what is fixed about a primitive, such as a dtype
    varies: Varies

    def __repr__(self) -> str:
        return f"<{self.op} {self.detail}>" if self.detail is not None else f"<{self.op}>"

    @property
    def primitive(self) -> Primitive:
        return PRIMITIVES[self.op]

    def with_inputs(self, inputs: Iterable["Node"]) -> "Node":
        new = tuple(inputs)
        return self if new == self.inputs else apply(self.op, *new, detail=self.detail)

    def __add__(self, other: "Value") -> "Node":
        return apply("add", self, other)

    def __radd__(self, other: float) -> "Node":
        return apply("add", other, self)

    def __sub__(self, other: "Value") -> "Node":
        return apply("subtract", self, other)

    def __mul__(self, other: "Value") -> "Node":
        return self if other is ONE or other == 1 else apply("multiply", self, other)

    def __rmul__(self, other: float) -> "Node":
        return self * other

    def __truediv__(self, other: "Value") -> "Node":
        return apply("divide", self, other)

    def __neg__(self) -> "Node":
        return apply("negative", self)

    def __gt__(self, other: "Value") -> "Node":
        return apply("less", other, self)

    def __lt__(self, other: "Value") -> "Node":
        return apply("less", self, other)

    def __le__(self, other: "Value") -> "Node":
        return apply("less_equal", self, other)


Value = Node | float
Results = Mapping[str, Node]

_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def _node(op: str, inputs: tuple[Node, ...], detail: Any, varies: Varies) -> Node:
    new = Node()
    new.op, new.inputs, new.detail, new.varies = op, inputs, detail, varies
    with _lock:
        return _nodes.setdefault((op, tuple(map(id, inputs)), repr(detail), varies), new)


def array(name: Any, varies: Varies = Varies.BY_ELEMENT) -> Node:
    return _node("array", (), name, varies)


def number(name: Any) -> Node:
    """Makes a number whose value is given with each call, so a new value compiles nothing."""
    return _node("number", (), name, Varies.NEVER)


def counter(name: str) -> Node:
    """Makes an array that has no memory. Each element is its own row-major index."""
    return _node("counter", (), name, Varies.BY_ELEMENT)


def constant(value: Value) -> Node:
    return value if isinstance(value, Node) else _node("constant", (), float(value), Varies.NEVER)


ONE = constant(1)
ROW_WIDTH = number("width")


def apply(op: str, *inputs: Value, detail: Any = None) -> Node:
    nodes, primitive = tuple(map(constant, inputs)), PRIMITIVES[op]
    if op == "partner" and nodes[0].varies != Varies.BY_ELEMENT:
        return nodes[0]
    if primitive.pairs or primitive.by_element:
        varies = Varies.BY_ELEMENT
    else:
        varies = Varies.BY_ROW if primitive.is_by_row else max(node.varies for node in nodes)
    return _node(op, nodes, detail, varies)


def fma(a: Value, b: Value, c: Value) -> Node:
    """Gives a * b + c. A GPU rounds it once, and fuses no other product with a sum."""
    return apply("fma", a, b, c)


def where(condition: Node, a: Value, b: Value) -> Node:
    return apply("where", condition, a, b)


def rounded(x: Node, dtype: str) -> Node:
    """Rounds x to a dtype. The gradient passes through unchanged."""
    return apply("round", x, detail=dtype)


def partner(x: Node, pairing: Pairing) -> Node:
    """Each element takes its partner's value. A formula can use only one pairing."""
    return apply("partner", x, detail=pairing)


def is_first(x: Node, pairing: Pairing) -> Node:
    """Gives a condition that holds on each pair's first element. Only x's shape matters."""
    return apply("is_first", x, detail=pairing)


def rotate(x: Node, cos: Node, sin: Node, pairing: Pairing) -> Node:
    """Each pair (a, b) becomes (a * cos - b * sin, b * cos + a * sin). The rest pass through."""
    return apply("rotate", x, cos, sin, detail=pairing)


def pairing_of(roots: Iterable[Node]) -> Pairing | None:
    """Finds a formula's one pairing. A kernel gives a thread both elements of a pair, which it
    cannot do for two pairings."""
    found = {node.detail for node in in_order(roots) if node.primitive.pairs}
    if len(found) > 1:
        raise ValueError("all of a formula's rotations must pair channels alike; split it in two")
    return found.pop() if found else None


def row_mean(x: Node) -> Node:
    return apply("row_mean", x)


def mean_share(g: Node) -> Node:
    """Gives a row's mean of a cotangent's terms. It reduces only if they differ."""
    return row_mean(g) if g.varies.is_by_element else g


def row_total(g: Node) -> Node:
    """Adds up a cotangent's terms over the whole row, however they broadcast."""
    return mean_share(g) * ROW_WIDTH


def normalize(x: Node, eps: Value, *, centered: bool) -> Node:
    """Gives (x - mean) * rstd, or x * rstd if it is not centred."""
    return apply("normalize", x, eps, detail=centered)


def statistics(normalized: Node) -> dict[str, Node]:
    """A norm's rstd, and its mean if it is centred."""
    both = apply("statistics", *normalized.inputs, detail=normalized.detail)
    return {name: apply(name, both) for name in ("mean", "rstd")[not normalized.detail :]}


def in_order(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Lists the roots and all that they need, inputs first. It does not look behind `known`
    nodes."""
    order: dict[Node, None] = {}
    pending = list(roots)[::-1]
    while pending:
        node = pending[-1]
        needed = [] if node in known else [each for each in node.inputs if each not in order]
        if needed and node not in order:
            pending += needed[::-1]
        else:
            order[pending.pop()] = None
    return list(order)


def leaves(roots: Iterable[Node], op: str) -> list[Node]:
    return [node for node in in_order(roots) if node.op == op]


def integer_arrays(roots: Iterable[Node]) -> set[Any]:
    """The names of the arrays that hold integers or bools. Only an `integer` step reads one."""
    sources = (node.inputs[0] for node in leaves(roots, "integer"))
    return {node.detail for node in sources if node.op == "array"}


def rewritten(results: Results, rule: Callable[[Node], Node]) -> dict[str, Node]:
    """Applies a rule to each node, once its inputs have been rewritten."""
    new: dict[Node, Node] = {}
    for node in in_order(results.values()):
        new[node] = rule(node.with_inputs(new[each] for each in node.inputs))
    return {name: new[node] for name, node in results.items()}


def substituted(results: Results, replacements: Mapping[Node, Node]) -> dict[str, Node]:
    """Gives the results with these nodes replaced, all at once."""
    new = dict(replacements)
    for node in in_order(results.values(), replacements):
        if node not in new:
            new[node] = node.with_inputs(new[each] for each in node.inputs)
    return {name: new[node] for name, node in results.items()}
