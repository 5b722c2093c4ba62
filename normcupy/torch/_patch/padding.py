"""Lets the host run ahead of the GPU while a transformers model trains on padded batches.

transformers asks whether a batch has any padding, and if not it leaves the masking to attention's
`is_causal`. The answer waits for all of the last step's kernels, so the GPU then waits for Python.
A mask that hides no padding means the same, and only takes longer. So while batches keep being
padded, we ask less and less often, and have the mask built. torch.compile never asks.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from normcupy._frameworks.torch.private import is_intercepted, saved_tensor_hooks
from normcupy._frameworks.torch.private.capture import (
    children_of,
    frame_callback,
    is_in_backward,
    pre_hooks_of,
)
from normcupy.torch._replay import cuda

# Other models may take a missing mask to mean something else. The tests compare each of these.
MODEL_TYPES = frozenset(
    """
    albert bert camembert cohere distilbert electra gemma gemma3_text glm4 gpt2 gpt_neox
    granite llama ministral mistral mixtral modernbert olmo olmo2 olmo3 phi phi3 qwen2 qwen2_moe
    qwen3 qwen3_moe roberta smollm3 stablelm starcoder2 xlm-roberta
    """.split()  # noqa: SIM905
)
_KNOWN_CODE = ("transformers.", "torch.", "peft.")
_MOST_UNASKED = 64  # calls in a row


class _Current(threading.local):
    model: Any = None  # This thread is running it on a batch that is taken to be padded.


_current = _Current()


def suits(module: Any) -> bool:
    """Whether it is the body, with no head, of a model whose masks we know."""
    is_body = getattr(module, "base_model", None) is module
    return is_body and getattr(module.config, "model_type", None) in MODEL_TYPES


@functools.lru_cache(256)
def _may_take_mask(forward: Callable[..., Any]) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return any("mask" in p.name or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def _attends_only(model: nn.Module, is_causal: bool) -> bool:
    """Whether all attention would have this causality without a mask, and no code of the user's
    gets the mask. It follows only the mask's way, since this runs in every step."""
    modules, has_attention = [*children_of(model).values()], False
    for module in modules:
        if module is None or not _may_take_mask(forward := type(module).forward):
            continue
        if "forward" in vars(module) or pre_hooks_of(module):
            return False
        if not str(getattr(forward, "__module__", "")).startswith(_KNOWN_CODE):
            return False
        if "is_causal" not in vars(module):
            modules += children_of(module).values()
        elif not (has_attention := module.is_causal == is_causal):
            return False
    return has_attention and ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward


def _sdpa_mask(*args: Any, **kwargs: Any) -> Any:
    """Builds a mask that transformers might leave out, if all attention would do the same."""
    if not is_dynamo_compiling() and (model := _current.model) is not None:
        is_causal = kwargs.get("allow_is_causal_skip", True)
        is_square = kwargs.get("q_length", 0) == kwargs.get("kv_length")
        is_own = kwargs.get("config") is model.config and kwargs.get("attention_mask") is not None
        if is_own and is_square and _attends_only(model, is_causal):
            kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return masking_utils.sdpa_mask(*args, **kwargs)


def _register() -> None:
    """Doing this at a later step would make torch.compile compile other models again."""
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
        and getattr(model.config, "is_causal", None) is None
        and model.config._attn_implementation == "sdpa"
        and torch.backends.cuda.mem_efficient_sdp_enabled()  # Flash attention takes no mask.
        and not (frame_callback() or is_intercepted() or saved_tensor_hooks() or is_in_backward())
        and cuda.stream_of(mask.device) is not None
    )


class Padding:
    """This stand-in calls the `forward` of a model's body, and remembers its padding."""

    method = "forward"

    def __init__(self, original: type[nn.Module]) -> None:
        self._original = original
        self._padded = self._unasked = 0  # These count the calls in a row, so far and to come.
        self._largest = 0  # No batch is known to have needed a larger mask.
        _register()

    def _is_taken_as_padded(self, mask: torch.Tensor) -> bool:
        # A batch that would need no mask must not run out of memory for one.
        size = mask.numel() * mask.shape[1]
        if self._unasked > 0 and size <= self._largest:
            self._padded, self._unasked = self._padded + 1, self._unasked - 1
        elif mask.all():
            self._padded = self._unasked = 0
        else:
            self._padded, self._largest = self._padded + 1, max(self._largest, size)
            self._unasked = min(self._padded, _MOST_UNASKED)
        return self._padded > 0

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        mask: Any = kwargs.get("attention_mask")
        if not (_may_assume(module, mask, kwargs) and self._is_taken_as_padded(mask)):
            return NotImplemented
        outer, _current.model = _current.model, module
        try:
            return self._original.forward(module, *args, **kwargs)
        finally:
            _current.model = outer
