"""Lets the host run ahead of the GPU while a transformers model trains on padded batches.

transformers asks whether a batch has any padding, and if not it leaves the masking to attention's
`is_causal`. The answer waits for all of the last step's kernels, so the GPU then waits for Python.
A mask that hides no padding means the same, and only takes longer. So while batches keep being
padded, we ask less and less often, and have the mask built. torch.compile never asks.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from transformers import masking_utils

from normcupy._frameworks.torch.private import is_intercepted, saved_tensor_hooks
from normcupy._frameworks.torch.private.capture import children_of, frame_callback, is_in_backward
from normcupy.torch._replay import cuda

_MOST_UNASKED = 64  # calls in a row


class _Current(threading.local):
    model: Any = None  # This thread is running it on a batch that is taken to be padded.


_current = _Current()


def _causalities(model: nn.Module) -> set[Any]:
    modules = [model]
    for module in modules:
        if module is not None:
            modules += children_of(module).values()
    return {vars(each).get("is_causal") for each in modules if each is not None} - {None}


def _sdpa_mask(*args: Any, **kwargs: Any) -> Any:
    """Builds a mask that transformers might leave out, if all attention would do the same."""
    if not is_dynamo_compiling() and (model := _current.model) is not None:
        is_causal = kwargs.get("allow_is_causal_skip", True)
        is_square = kwargs.get("q_length", 0) == kwargs.get("kv_length")
        is_own = kwargs.get("config") is model.config and kwargs.get("attention_mask") is not None
        if is_own and is_square and _causalities(model) == {is_causal}:
            kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return masking_utils.sdpa_mask(*args, **kwargs)


@functools.cache
def _register() -> None:
    if masking_utils.AttentionMaskInterface()["sdpa"] is masking_utils.sdpa_mask:
        masking_utils.AttentionMaskInterface.register("sdpa", _sdpa_mask)


def _may_assume(model: Any, mask: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is a plain training step. Both passes of a checkpoint must get the same mask."""
    return (
        model.training
        and torch.is_grad_enabled()
        and type(mask) is torch.Tensor
        and mask.ndim == 2
        and mask.device.type == cuda.DEVICE_TYPE
        and "is_causal" not in kwargs
        and model.config._attn_implementation == "sdpa"
        and not (frame_callback() or is_intercepted() or saved_tensor_hooks() or is_in_backward())
        and cuda.stream_of(mask.device) is not None
    )


class Padding:
    """This stand-in calls the `forward` of a model's body, and remembers its padding."""

    method = "forward"

    def __init__(self, original: type[nn.Module]) -> None:
        self._original = original
        self._padded = self._unasked = 0  # These count the calls in a row, so far and to come.

    def _is_taken_as_padded(self, mask: torch.Tensor) -> bool:
        if self._unasked > 0:
            self._padded, self._unasked = self._padded + 1, self._unasked - 1
        else:
            self._padded = 0 if mask.all() else self._padded + 1
            self._unasked = min(self._padded, _MOST_UNASKED)
        return self._padded > 0

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        mask: Any = kwargs.get("attention_mask")
        if not (_may_assume(module, mask, kwargs) and self._is_taken_as_padded(mask)):
            return NotImplemented
        _register()
        outer, _current.model = _current.model, module
        try:
            return self._original.forward(module, *args, **kwargs)
        finally:
            _current.model = outer
