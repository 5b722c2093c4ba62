"""Stand-ins for tensors and what is computed from them, which record one way through the code."""

import dis
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from normcupy.torch._regions.nodes import call_module, cast_of, name_of, parse, reads

CONSTANTS = (
    bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format,
)  # fmt: skip
# None of these is ever None, which a stand-in could not show.
_ATTRIBUTES = (
    "dtype", "device", "type", "T", "mT", "is_cuda", "is_nested", "requires_grad", "eps", "min",
    "max",
)  # fmt: skip
_HIGHEST_RANK = 6
_MOST_BRANCHES = 32


class Unsupported(Exception):
    """The code does something that a trace could not repeat. The message says what."""


def branch(condition: Any) -> None:
    """Marks where the code tests a value. `meta["taken"]` is this graph's outcome."""


def broadcast_shape(a: Any, b: Any) -> Any:
    return a if a == b else torch.broadcast_shapes(a, b)


class Recorder:
    """Builds a graph. Its first branches go as `outcomes` says, and the later ones are taken."""

    def __init__(self, outcomes: Sequence[bool]) -> None:
        self.graph = Graph()
        self.outcomes = list(outcomes)
        self.owner: Any = ()  # the route of the inlined child whose code is running
        self._branches = 0
        self._inputs: dict[str, Value] = {}

    def input(self, name: str) -> "Value":
        if name not in self._inputs:
            with self.graph.inserting_before():
                self._inputs[name] = Value(self, self.graph.placeholder(name))
        return self._inputs[name]

    def unwrapped(self, argument: Any) -> Any:
        def node_of(leaf: Any) -> Any:
            if not isinstance(leaf, (Value, *CONSTANTS)):
                raise Unsupported("passes or returns an object that is not a tensor or a constant")
            return leaf._node if isinstance(leaf, Value) else leaf

        return map_aggregate(argument, node_of)

    def record(self, target: Any, /, *args: Any, **kwargs: Any) -> "Value":
        """Nodes are named by their place, so graphs agree on names for as long as they agree."""
        kind = "call_method" if isinstance(target, str) else "call_function"
        args, kwargs = self.unwrapped((args, kwargs))
        node = self.graph.create_node(kind, target, args, kwargs, f"value_{len(self.graph.nodes)}")
        node.meta["owner"] = self.owner
        return Value(self, node)

    def decide(self, condition: "Value") -> bool:
        if self._branches == _MOST_BRANCHES:
            raise Unsupported("has too many branches")
        if self._branches == len(self.outcomes):
            self.outcomes.append(True)
        taken = self.outcomes[self._branches]
        self.record(branch, condition)._node.meta["taken"] = taken
        self._branches += 1
        return taken

    def shape_of(self, node: Node) -> "Value":
        """Read from what an elementwise result is made of, so that it need not be computed."""
        if unary := cast_of(node) or parse(node, "silu"):
            return self.shape_of(unary[0])
        product = parse(node, "mul")
        if product and all(map(_is_operand, product)) and any(map(_is_unary, product)):
            return self.record(broadcast_shape, *map(self._operand_shape, product))
        return self.record(getattr, Value(self, node), "shape")

    def _operand_shape(self, node: Node) -> "Value":
        if _is_unary(node):
            return self.shape_of(node)
        return self.record(getattr, Value(self, node), "shape", ())  # an input may be a number


def _is_unary(node: Any) -> bool:
    return bool(cast_of(node) or parse(node, "silu"))


def _is_operand(node: Any) -> bool:
    return _is_unary(node) or (isinstance(node, Node) and node.op == "placeholder")


def _is_shape(node: Node) -> bool:
    return node.target is broadcast_shape or reads(node, "shape")


class Value:
    __slots__ = ("_node", "_recorder")

    def __init__(self, recorder: Recorder, node: Node) -> None:
        object.__setattr__(self, "_recorder", recorder)
        object.__setattr__(self, "_node", node)

    @property
    def is_dtype(self) -> bool:
        return reads(self._node, "dtype")

    def __getattr__(self, name: str) -> Any:
        recorder = self._recorder
        if name == "shape":
            return recorder.shape_of(self._node)
        if name == "ndim":
            return recorder.record(len, self.shape)
        if name == "size":
            return lambda dim=None: self.shape if dim is None else self.shape[dim]
        is_method = callable(getattr(torch.Tensor, name, None))
        of_metadata = name_of(self._node) == "getattr" or self._node.target is torch.finfo
        if name in _ATTRIBUTES and (of_metadata or not is_method):
            return recorder.record(getattr, self, name)
        if is_method and not name.startswith("_"):
            return lambda *args, **kwargs: recorder.record(name, self, *args, **kwargs)
        raise Unsupported(f"reads a tensor's {name}")

    def __bool__(self) -> bool:
        return self._recorder.decide(self)

    def __contains__(self, part: Any) -> bool:
        if self._node.target is not str:
            raise Unsupported("looks for something in a tensor")
        return bool(self._recorder.record(operator.contains, self, part))

    def __getitem__(self, key: Any) -> "Value":
        if self._node.target is call_module and isinstance(key, int | str):
            raise Unsupported("takes an item of a child's result, which may be None")
        return self._recorder.record(operator.getitem, self, key)

    def __iter__(self) -> Iterator["Value"]:
        node = self._node
        lengths: Any = None
        if chunks := parse(node, "chunk"):  # which may give fewer than it is asked for
            lengths = [chunks[1]] if type(chunks[1]) is int else None
        elif _is_shape(node) or (name_of(node) == "getitem" and _is_shape(node.args[0])):
            lengths = range(_HIGHEST_RANK + 1)
        elif node.target in ("split", torch.split) and isinstance(node.args[-1], tuple | list):
            lengths = [len(node.args[-1])]
        if lengths is None:
            raise Unsupported("unpacks a value whose length is not known")

        targets = _unpacking_targets(inspect.currentframe().f_back)  # type: ignore[union-attr]
        if chunks and targets == chunks[1]:  # too few then raise, either way
            return iter([self[i] for i in range(targets)])
        length = self._recorder.record(len, self)
        for count in [targets] if targets else lengths:
            if length == count:
                return iter([self[i] for i in range(count)])
        if targets:
            raise ValueError(f"expected {targets} values to unpack")
        raise Unsupported("unpacks more or fewer values than we foresee")


def _unpacking_targets(frame: Any) -> int:
    """How many names the frame is unpacking into; 0 if it is not, or if one is starred."""
    opcode, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return argument if dis.opname[opcode] == "UNPACK_SEQUENCE" else 0


def _recorded(function: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: Value, *others: Any) -> Value:
        return self._recorder.record(function, *((*others, self) if reflected else (self, *others)))

    return method


def _refused(what: str) -> Any:
    def method(*_: Any) -> NoReturn:
        raise Unsupported(what)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Value, f"__{_name}__", _recorded(getattr(operator, _name)))
    setattr(Value, f"__r{_name}__", _recorded(getattr(operator, _name), reflected=True))
    setattr(Value, f"__i{_name}__", _recorded(getattr(operator, f"i{_name}")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "and", "or", "matmul"):
    setattr(Value, f"__{_name}__", _recorded(getattr(operator, f"__{_name}__")))
for _name in ("iand", "ior", "setitem"):
    setattr(Value, f"__{_name}__", _recorded(getattr(operator, _name)))
for _name in ("index", "float", "hash", "repr", "format"):
    setattr(Value, f"__{_name}__", _refused("needs a tensor's value or size as a Python value"))
Value.__setattr__ = _refused("sets a tensor's attribute")  # type: ignore[method-assign]
