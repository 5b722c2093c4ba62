"""Whether a trace may run a child's code in place of calling the child."""

from typing import Any

from torch import nn
from torch.nn.modules import module as every

from normcupy.torch._patch.candidates import is_norm

# They are traced even where nothing in them fuses, to show that they take any layout.
TRANSPARENT = (nn.Conv2d, nn.Dropout)
ORIGINAL = "_normcupy_original"  # on a method that `patch` made, the class that it stands in for


def unpatched(kind: type, method: str) -> type:
    """The class whose own code this method runs."""
    return getattr(getattr(kind, method), ORIGINAL, kind)


def is_small(child: nn.Module) -> bool:
    """An activation, a norm or a transparent layer."""
    stateless = not any(each._parameters or each._buffers for each in child.modules())
    usual = type(child).__call__ is nn.Module.__call__
    return usual and (stateless or is_norm(child) or type(child) in TRANSPARENT)


def has_hooks(child: nn.Module) -> bool:
    return bool(
        child._forward_hooks
        or child._forward_pre_hooks
        or child._backward_hooks
        or child._backward_pre_hooks
        or all_have_hooks()
    )


def all_have_hooks() -> bool:
    return bool(
        every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def is_wrapped(child: nn.Module) -> bool:
    """Whether something has replaced its `forward` on the instance."""
    if "forward" not in child.__dict__:
        return False
    return getattr(child.__dict__["forward"], "__func__", None) is not type(child).forward


def only_moves_inputs(child: Any) -> bool:
    """Whether its wrapper is accelerate's, with nothing to do but move the inputs to a device."""
    hook = child.__dict__.get("_hf_hook")
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and not (child._parameters or child._buffers or hook.io_same_device or hook.no_grad)
        and getattr(child._old_forward, "__func__", None) is type(child).forward
    )
