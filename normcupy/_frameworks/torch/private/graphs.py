"""The private names of torch's that the backends use to read and edit Dynamo's graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _nn as nn_builtins
from torch._dynamo import register_backend
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node

__all__ = [
    "FakeTensor",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "OperatorBase",
    "nn_builtins",
    "register_backend",
]

SET_DATA = "_set_data"  # the function that Dynamo records for `tensor.data = other`
untracked_view = torch.ops.aten._unsafe_view  # Autograd takes its result for a new tensor.


def inductor_backend(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    return torch._TorchCompileInductorWrapper(mode, options, None)


def schema_of(overload: OpOverload) -> Any:
    return overload._schema


def name_of_op(overload: OpOverload) -> str:
    """Names an op without its namespace and its overload."""
    return overload._opname


def is_grouped_mm(target: Any) -> bool:
    return target is torch._grouped_mm


def is_static_input(node: Node) -> bool:
    """Whether Dynamo has marked this input as a module's parameter or buffer."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def copy_source(node: Node, copy: Node) -> None:
    """Tells a node's copy where Dynamo found its value. AOTAutograd knows parameters by that."""
    if hasattr(node, "_dynamo_source"):
        copy._dynamo_source = node._dynamo_source


def checkpoint_context(body: GraphModule) -> Callable[..., Any] | None:
    """Gives the `context_fn` of the checkpoint that has this body, if it has one."""
    return body.meta.get("_checkpoint_context_fn")
