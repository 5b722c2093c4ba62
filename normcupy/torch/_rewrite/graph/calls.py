"""Which of torch's functions a node calls, however it is spelled, and how to edit such calls."""

import operator
import re
from collections.abc import Callable
from pathlib import PurePath
from types import FunctionType
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from normcupy._frameworks.torch.private import graphs
from normcupy.torch._rewrite.graph.tensors import TensorMeta, meta, set_meta


def _home(function: Any) -> str:
    """Names the module that defines a function. A wrapper may copy another's `__module__`."""
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "")
    return getattr(function, "__module__", None) or ""


_OWNERS = (operator, torch, functional, torch.linalg, graphs.nn_builtins)
NAMES: dict[Any, str] = {
    function: name
    for owner in _OWNERS
    for name, function in vars(owner).items()
    if not name.startswith("_")
    and not isinstance(function, type)
    and _home(function).partition(".")[0] in ("torch", "_operator")
    and callable(function)
} | {getattr: "getattr"}
_SYNONYMS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("swapaxes", "swapdims"), "transpose"),
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "clip": "clamp",
    "__eq__": "eq",
    "__and__": "and_",
    "__or__": "or_",
    "moveaxis": "movedim",
}
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
# A pass has changed these calls of attention, so their results may have other strides.
REROUTED = ("rerouted_attention", "attention_in_groups")
ATTENTIONS = ("scaled_dot_product_attention", *REROUTED)
PRODUCTS = ("linear", "matmul", "bmm", "mm", *ATTENTIONS, *CONVOLUTIONS)
SOFTMAXES = ("softmax", "log_softmax")
_FLOAT_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double")
CASTS = (*_FLOAT_CASTS, "bool", "int", "long")
COPIES = (*_FLOAT_CASTS, "clone", "contiguous")  # These may copy floats to floats.
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
# These functions draw random numbers, though not all of them have an ATen op of the same name.
_DROPOUTS = (
    "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout",
)  # fmt: skip


def name_of(node: Any) -> str | None:
    """Names the method, public torch function or declared function of ours that a node calls. Any
    other node gives None."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return None
    name = node.target if isinstance(node.target, str) else NAMES.get(node.target)
    return name and _SYNONYMS.get(name, name)


def spelling_of(node: Node) -> str:
    """Gives the name that a node's target gives itself. Unlike `name_of`, it proves nothing about
    the target, so use it only in messages and to rule things out."""
    target = getattr(node.target, "overloadpacket", node.target)
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def _aten_overloads(name: str) -> list[Any]:
    """Gives all overloads of the ATen op with this name, if there is one."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, graphs.OpOverloadPacket) else ()
    return [getattr(packet, each) for each in overloads]


def aten_tags(name: str) -> set[torch.Tag]:
    return {tag for each in _aten_overloads(name) for tag in each.tags}


def aten_schemas(name: str) -> list[Any]:
    return [*map(graphs.schema_of, _aten_overloads(name))]


def is_random(node: Node) -> bool:
    name = spelling_of(node)
    if name in _DROPOUTS:
        return [*node.args[2:], node.kwargs.get("training")][0] is not False
    return name == "gumbel_softmax" or torch.Tag.nondeterministic_seeded in aten_tags(name)


def keywords(node: Node) -> dict[str, Any]:
    return {_KEYWORDS.get(key, key): value for key, value in node.kwargs.items()}


def attention_arguments(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0.0,
    is_causal: Any = False, **options: Any,
) -> Any:  # fmt: skip
    """Splits the arguments of `scaled_dot_product_attention` into four tensors and a dict."""
    return query, key, value, attn_mask, {"dropout_p": dropout_p, "is_causal": is_causal, **options}


def located(node: Node, reason: str) -> str:
    """Adds the node's name, and the model's file and line, to a reason for leaving it."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    place = f" at {PurePath(frames[-1][0]).name}:{frames[-1][1]}" if frames else ""
    return f"{name_of(node) or spelling_of(node) or node.target}{place}: {reason}"


def copy_node(graph: Graph, node: Node, argument: Callable[[Node], Node]) -> Node:
    new = graph.node_copy(node, argument)
    graphs.copy_source(node, new)
    return new


def insert(before: Node, result: TensorMeta | None, target: Any, *args: Any) -> Node:
    with before.graph.inserting_before(before):
        kind = "call_method" if isinstance(target, str) else "call_function"
        new = before.graph.create_node(kind, target, args)
    new.meta["stack_trace"] = before.meta.get("stack_trace")
    return set_meta(new, result)


def insert_traced(before: Node, fake: Any, target: Any, *args: Any) -> Node:
    """Inserts a call whose result is known by a fake tensor, as Dynamo's own are."""
    new = insert(before, None, target, *args)
    new.meta = {"example_value": fake}
    return new


def insert_contiguous(before: Node, x: Node) -> Node:
    """Inserts a row-major copy of a tensor, for a reader that records no gradient."""
    own = meta(x).fresh(requires_grad=False)
    return insert(before, own.in_order(tuple(range(own.ndim))), "contiguous", x)


def replace(node: Node, new: Node) -> None:
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
