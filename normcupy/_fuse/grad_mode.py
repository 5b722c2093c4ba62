"""What a fused function does to torch's autograd while it is traced."""

import itertools
import sys
import traceback
import types

from normcupy._fuse.promotion import TorchPromotion


def _is_custom_derivative(frame: types.FrameType) -> bool:
    """Whether the frame is that of a method of an `autograd.Function`, such as `apply`."""
    owner = frame.f_globals.get(frame.f_code.co_qualname.partition(".")[0])
    return isinstance(owner, type) and issubclass(owner, sys.modules["torch"].autograd.Function)


def _is_within_trace(frame: types.FrameType) -> bool:
    return bool(frame.f_globals.get("__name__") != "normcupy._fuse.trace")


def is_turned_off(promotion: TorchPromotion) -> bool:
    """Whether grad mode was on when the function was called, and is off now. It raises where the
    formula's gradient would not be the function's."""
    is_on = promotion.setting("is_grad_enabled")
    if not promotion.at_start[sys.modules["torch"].is_grad_enabled]:
        if is_on:
            raise TypeError("a formula cannot turn gradients on; do that around the call")
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    if any(map(_is_custom_derivative, itertools.takewhile(_is_within_trace, frames))):
        raise TypeError(
            "a formula cannot use an autograd.Function's backward; call it outside the formula, "
            "or write it with nc.stop_gradient"
        )
    return not is_on
