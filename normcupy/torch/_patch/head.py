"""The stand-in for a linear layer with an odd number of outputs, such as GPT-2's head. A layer is
one call, so there is nothing to capture."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn import functional

from normcupy._frameworks.torch.private.capture import frame_callback
from normcupy._frameworks.torch.private.graphs import nn_builtins
from normcupy.torch._rewrite.runtime.odd_linear import has_odd_shape, odd_linear


def is_odd_head(module: nn.Module) -> bool:
    return type(module) is nn.Linear and has_odd_shape(module.out_features, module.in_features)


def _is_torchs_own() -> bool:
    """Whether a layer still runs torch's code. ZeRO-3, for one, replaces `F.linear`."""
    is_own_forward = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
    return is_own_forward and functional.linear is nn_builtins.linear


class Head:
    method = "forward"

    def run(self, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(args) != 1 or kwargs or frame_callback() is not None or not _is_torchs_own():
            return NotImplemented
        return odd_linear(args[0], module.weight, module.bias)
