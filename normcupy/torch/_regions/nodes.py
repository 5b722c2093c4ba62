"""What an fx node computes, however it is spelled."""

import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional


def add_bias(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """The last step of a 2-D convolution, as a node of its own."""
    return x + bias.to(x.dtype)[:, None, None]


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call whose code the graph does not show."""
    return module(*args, **kwargs)


def _unary(input: Any) -> Any:
    return (input,)


def _binary(input: Any, other: Any) -> Any:
    return input, other


def _reshape(input: Any, *shape: Any) -> Any:
    return input, tuple(shape[0]) if isinstance(shape[0], tuple | list) else shape


# The arguments of each function. A call with any other (alpha=, out=, dtype=) is not understood.
_SIGNATURES: dict[str, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys(("square", "sqrt", "rsqrt", "reciprocal", "sigmoid", "tanh", "erf"), _unary),
    **dict.fromkeys(("add", "sub", "mul", "div", "floordiv", "getitem", "getattr"), _binary),
    "add_bias": _binary,
    "pow": lambda input, exponent: (input, exponent),
    "silu": lambda input, inplace=False: (input,),
    "relu": lambda input, inplace=False: (input,),
    "gelu": lambda input, approximate="none": (input, approximate),
    "clamp": lambda input, min=None, max=None: (input, min, max),
    "chunk": lambda input, chunks, dim=0: (input, chunks, dim),
    "reshape": _reshape,
    "mean": lambda input, dim, keepdim=False: (input, dim, keepdim),
    "var": lambda input, dim, unbiased=True, keepdim=False, *, correction=None: (
        input, dim, keepdim, unbiased if correction is None else correction,
    ),
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: (
        input, normalized_shape, weight, bias, eps,
    ),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: (
        input, normalized_shape, weight, None, eps,
    ),
    "group_norm": lambda input, num_groups, weight=None, bias=None, eps=1e-5: (
        input, num_groups, weight, bias, eps,
    ),
    "normalize": lambda input, p=2.0, dim=1, eps=1e-12: (input, p, dim, eps),
    "conv2d": lambda input, weight, bias, *rest: (input, weight, bias, *rest),
    "dropout": lambda input, p=0.5, training=True, inplace=False: (input,),
    "to": lambda input, dtype: (input, dtype),
    "type_as": _binary,
    **dict.fromkeys(("half", "bfloat16", "float", "double"), _unary),
}  # fmt: skip
_SYNONYMS = {"truediv": "div", "multiply": "mul", "clip": "clamp", "view": "reshape", "type": "to"}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_FUNCTIONS: dict[Any, str] = {
    function: name
    for name in (*_SIGNATURES, *_SYNONYMS)
    for owner in (operator, torch, functional)
    if callable(function := getattr(owner, name, None))
} | {getattr: "getattr", add_bias: "add_bias"}
_CASTS = {
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_IN_PLACE = {
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "iand",
    "ior",
    "setitem",
}


def name_of(node: Any) -> str | None:
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return None
    name = node.target if isinstance(node.target, str) else _FUNCTIONS.get(node.target)
    return name and _SYNONYMS.get(name, name)


def parse(node: Any, name: str) -> Any:
    """The node's arguments, in the order of the table above, if it calls this function."""
    if name_of(node) != name:
        return None
    keywords = {_KEYWORDS.get(key, key): value for key, value in node.kwargs.items()}
    try:
        return _SIGNATURES[name](*node.args, **keywords)
    except (TypeError, IndexError):
        return None


def either_way(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """The operands of a sum or product, in both orders."""
    if operands := parse(node, name):
        yield operands
        yield operands[::-1]


def is_number(value: Any) -> bool:
    """Whether it is a constant that our kernels can take."""
    largest = torch.finfo(torch.float32).max
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= largest


def plus_number(node: Any) -> tuple[Any, float]:
    """(a, c) for a + c, and (node, 0) for anything else."""
    return next(((a, c) for a, c in either_way(node, "add") if is_number(c)), (node, 0))


def cast_of(node: Any) -> tuple[Node, Any] | None:
    """What a cast reads, and its dtype or a node that has that dtype."""
    name = name_of(node)
    if name not in ("to", "type_as", *_CASTS) or not (arguments := parse(node, name)):
        return None
    source, target = arguments[0], _CASTS.get(name) or arguments[1]
    if attribute := parse(target, "getattr"):
        return (source, attribute[0]) if attribute[1] == "dtype" else None
    return (source, target) if name == "type_as" or isinstance(target, torch.dtype) else None


def uncast(node: Any) -> Any:
    while cast := cast_of(node):
        node = cast[0]
    return node


def mutates(node: Node) -> bool:
    if node.op not in ("call_method", "call_function"):
        return False
    name = node.target if isinstance(node.target, str) else node.target.__name__
    given: Any = node.kwargs
    if inspect.isfunction(node.target) and "inplace" in node.target.__code__.co_varnames:
        given = inspect.signature(node.target).bind(*node.args, **given).arguments
    in_place = name in _IN_PLACE or (name.endswith("_") and name not in ("and_", "or_", "__eq__"))
    return in_place or given.get("inplace", False) is not False or "out" in given


def has_effects(node: Node) -> bool:
    """Whether running it twice might differ from running it once. An unknown function might."""
    if node.op == "call_method":
        return mutates(node) or node.target in ("backward", "bernoulli", "multinomial")
    home = getattr(node.target, "__module__", None) or ""
    unknown = home.startswith("torch") and name_of(node) in (None, "dropout")
    return node.target is call_module or mutates(node) or (unknown and bool(node.all_input_nodes))


def reads(node: Any, attribute: str) -> bool:
    arguments = parse(node, "getattr")
    return arguments is not None and arguments[1] == attribute
