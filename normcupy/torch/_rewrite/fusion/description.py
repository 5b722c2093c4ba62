"""Names a region in the field's words, for reports and logs."""

from collections.abc import Iterator, Sequence

from torch.fx import Node

from normcupy._formula import graph
from normcupy.torch._rewrite.fusion.lowering import Piece
from normcupy.torch._rewrite.graph.calls import name_of
from normcupy.torch._rewrite.graph.tensors import meta
from normcupy.torch._rewrite.ops.indexing import axes_of
from normcupy.torch._rewrite.ops.movement import Joined, Padded
from normcupy.torch._rewrite.ops.operations import Light

# Each activation has a name of its own, and another as a gate.
_ACTIVATIONS = {
    "silu": ("SiLU", "SwiGLU"),
    "gelu": ("GELU", "GeGLU"),
    "gelu_tanh": ("GELU", "GeGLU"),
    "relu": ("ReLU", "ReGLU"),
}
_WORDS = {
    **{op: op for op in ("add", "abs", "sigmoid", "tanh", "softplus", "exp", "log", "sqrt")},
    "softmax": "softmax",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "power": "pow",
    "row_sum": "sum",
    "row_mean": "mean",
    "straight_through": "bias",
    "normal_cdf": "erf",
    "partner": "RoPE",
    "stop_gradient": "clamp",
}
_TORCH_WORDS = {"filled": "masked_fill", "spliced": "cat", "stacked": "stack"}
_AROUND_A_NORM = ("add", "multiply", "round")
_AROUND_A_ROTATION = (*_AROUND_A_NORM, "subtract", "negative", "where", "is_first")
_GELU_CUBIC = 0.044715


def _factors(step: graph.Node) -> list[graph.Node]:
    """Gives a value's factors, looking through its outermost products and casts."""
    factors = {each for each in graph.in_order([step]) if each.op not in ("multiply", "round")}
    return [each for each in graph.in_order([step], factors) if each in factors]


def _activation(factor: graph.Node, others: Sequence[graph.Node]) -> tuple[str, list[graph.Node]]:
    """Names the activation that the model calls or spells out here, or gives "" if there is none.
    It also gives the operands of the whole product."""
    if factor.op == "activate":
        return factor.detail, [factor.inputs[0], *others]
    if factor.op == "where" and factor.inputs[0] is (factor.inputs[2] <= 0):
        return "relu", [factor.inputs[2], *others]
    steps = graph.in_order([factor], others)
    is_cubic = any(each.detail == _GELU_CUBIC for each in graph.leaves(steps, "constant"))
    is_gelu = factor.op == "normal_cdf" or (is_cubic and any(n.op == "tanh" for n in factor.inputs))
    name = "gelu" if is_gelu else "silu" if factor.op == "sigmoid" else ""
    return "" if {*steps}.isdisjoint(others) else name, [*others]


class _Words:
    """The names of a piece's steps. It goes from the piece's result to its loads, and names the
    largest idiom at each step."""

    def __init__(self, piece: Piece) -> None:
        self._steps, whole = graph.in_order([piece.result]), axes_of(piece.box.at)
        self._wide = {load for load, (_, index) in piece.loads.items() if axes_of(index) == whole}
        rows = {load for load in self._wide if meta(piece.loads[load][0]).ndim > 1}
        self._wide = rows or self._wide or {*piece.loads}  # One row is as wide as its weight.
        for step in self._steps:
            if not self._wide.isdisjoint(step.inputs):
                self._wide.add(step)
        self._named: dict[graph.Node, str | None] = {}
        self._absorbed: set[graph.Node] = set()
        for step in reversed(self._steps):
            if step in self._wide and step not in self._absorbed:
                idioms = self._dropout, self._log_softmax, self._rope, self._norm, self._gated
                idiom = next(filter(None, (name(step) for name in idioms)), None)
                self._named[step] = idiom or _WORDS.get(step.op)

    def __iter__(self) -> Iterator[str]:
        return filter(None, map(self._named.get, self._steps))

    def _absorb(self, step: graph.Node, *operands: graph.Node) -> None:
        self._absorbed |= {*graph.in_order([step], operands)} - {*operands}

    def _dropout(self, step: graph.Node) -> str | None:
        factor = step.inputs[1] if step.op == "multiply" else None
        if not factor or factor.op != "where" or factor.inputs[0].op != "is_kept":
            return None
        self._absorb(step, step.inputs[0])
        return "dropout"

    def _log_softmax(self, step: graph.Node) -> str | None:
        if step.op != "subtract" or step.inputs[1].op != "log_total":
            return None
        self._absorb(step, *step.inputs[1].inputs)
        return "log-softmax"

    def _norm(self, step: graph.Node) -> str | None:
        """Names the norm that ends at this step, if any. The name covers its weight and bias, and a
        scale or shift that many rows share."""
        core = step
        while core.op in _AROUND_A_NORM and len(wide := self._wide.intersection(core.inputs)) == 1:
            (core,) = wide
        if core.op == "normalize":
            self._absorb(step, core.inputs[0])
            return "LayerNorm" if core.detail else "RMSNorm"
        if core.op not in ("multiply", "divide"):
            return None
        for x in self._wide.intersection(_factors(core.inputs[0])):
            for op, name in (("row_sum", "L2 norm"), ("row_mean", "RMSNorm")):
                if graph.apply(op, x * x) in graph.in_order(core.inputs[1:], [x]):
                    self._absorb(step, x)
                    return name
        return None

    def _gated(self, step: graph.Node) -> str | None:
        factors = [each for each in _factors(step) if each in self._wide]
        for factor in factors:
            name, operands = _activation(factor, [each for each in factors if each is not factor])
            if name:
                self._absorb(step, *operands)
                return _ACTIVATIONS[name][len(operands) > 1]
        return None

    def _rope(self, step: graph.Node) -> str | None:
        for partner in self._wide.intersection(graph.leaves([step], "partner")):
            ends = {partner, *partner.inputs}
            between = self._wide.intersection(graph.in_order([step], ends)) - ends
            if all(each.op in _AROUND_A_ROTATION for each in between):
                self._absorb(step, *partner.inputs)
                return "RoPE"
        return None


def describe_region(light: Light, pieces: Sequence[Piece]) -> str:
    found = [word for piece in pieces for word in _Words(piece)]
    moves = (Padded, Joined) if "RoPE" not in found or len(pieces) > 1 else (Padded,)
    for node, operation in light.items():
        name = name_of(node) or ""
        if isinstance(operation, moves) or getattr(operation, "repeats", False) or name == "filled":
            found.append(_TORCH_WORDS.get(name, name))
    return " + ".join(dict.fromkeys(found)) or "copy"


def describe_group_norm(node: Node) -> str:
    words = ["add", "GroupNorm"] if len(node.args) > 4 else ["GroupNorm"]
    if activation := node.kwargs["activation"]:
        words.append(_ACTIVATIONS[str(activation)][0])
    return " + ".join(words)
