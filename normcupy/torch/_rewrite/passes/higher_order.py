"""Runs Dynamo's higher-order ops as eager torch would.

Dynamo leaves these for a compiler to finish. Called as they are, a checkpoint draws other random
numbers in its second pass, and a custom Function's backward pass has no derivative of its own.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from normcupy._frameworks.torch.private import graphs
from normcupy.torch._rewrite.graph.calls import located
from normcupy.torch._rewrite.graph.tensors import tensors_in

# A Body takes the graph within a higher-order op, and gives the function that runs it.
Body = Callable[[GraphModule], Callable[..., Any]]
_FUNCTION, _REGIONS = "autograd_function_apply", ("tag_activation_checkpoint", "invoke_subgraph")


def _checkpointed(node: Node, body: GraphModule, run: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a function that runs the body under a checkpoint. Dynamo traced it as one that is not
    reentrant, whichever kind the model asks for."""
    options: dict[str, Any] = {**node.kwargs, "use_reentrant": False}
    if context_fn := graphs.checkpoint_context(body):
        options["context_fn"] = context_fn

    def checkpointed(*arguments: Any) -> Any:
        return checkpoint(run, *arguments, **options)

    return checkpointed


def _inlined(run: Callable[..., Any]) -> Callable[..., Any]:
    def nested_region(*arguments: Any) -> Any:  # An fx graph cannot call a bound method.
        return run(*arguments)

    return nested_region


def _differentiable_once(node: Node) -> Callable[..., Any]:
    apply: Any = node.target
    message = located(
        node,
        "a custom autograd.Function has no second derivative once Dynamo has captured it. For "
        "create_graph=True, leave its module out: pass its name to patch(model, exclude=...), or "
        "wrap the call in torch.compiler.disable",
    )

    def refuse(_: Any) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(message)

    def custom_function(*arguments: Any, **options: Any) -> Any:
        results = apply(*arguments, **options)
        for history in filter(None, {each.grad_fn for each in tensors_in(results)}):
            history.register_prehook(refuse)
        return results

    return custom_function


def higher_order_name(node: Node) -> str | None:
    return node.target.name() if isinstance(node.target, graphs.HigherOrderOperator) else None


def eager_bodies(module: GraphModule) -> list[GraphModule]:
    """Gives the graphs within the module's checkpoints, nested regions and custom Functions."""
    calls = (n for n in module.graph.nodes if higher_order_name(n) in (_FUNCTION, *_REGIONS))
    references = (each for call in calls for each in call.all_input_nodes if each.op == "get_attr")
    found = (operator.attrgetter(str(each.target))(module) for each in references)
    return [each for each in found if isinstance(each, GraphModule)]


def lower_higher_order_ops(module: GraphModule, function_of: Body) -> None:
    """Replaces the module's checkpoints, nested regions and custom Functions, in place."""
    for node in module.graph.nodes:
        name = higher_order_name(node)
        if name == _FUNCTION:
            node.target = _differentiable_once(node)
        elif name in _REGIONS:
            reference: Any = node.args[0]
            body = module.get_submodule(reference.target)
            assert isinstance(body, GraphModule)
            if name == "invoke_subgraph":
                node.target, node.args = _inlined(function_of(body)), node.args[2:]
            else:
                node.target, node.args = _checkpointed(node, body, function_of(body)), node.args[1:]
            node.kwargs = {}
