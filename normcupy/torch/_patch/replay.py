"""Makes a reentrant checkpoint's second pass draw the dropout masks of its first.

A graph's masks are not those of the module's own code, and one pass may be captured though the
other is not. The first pass runs in an autograd.Function, and the second in a backward pass.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch.utils.checkpoint import CheckpointError

from normcupy._frameworks.torch.private import capture as private
from normcupy._frameworks.torch.private import saved_tensor_hooks
from normcupy.torch._rewrite.passes.dropout import KeyedDropouts


class _Thread(threading.local):
    is_redrawing = False  # No module is captured while this is set.


thread = _Thread()


class Replay:
    """A replay remembers whether one module's first passes drew keys."""

    def __init__(self) -> None:
        self._drew_keys, self._is_replayed = frozenset[bool | None](), False

    def note(self, draws_keys: bool | None) -> None:
        """Notes a call. A graph that has no dropout gives None, since any path repeats it."""
        if (draws_keys is None and not self._drew_keys) or private.is_in_backward():
            return
        if private.is_in_custom_function():
            earlier = frozenset() if self._is_replayed else self._drew_keys
            self._drew_keys, self._is_replayed = earlier | {draws_keys} - {None}, False
        elif torch.is_grad_enabled() and saved_tensor_hooks():
            # A non-reentrant checkpoint may repeat this call, and own code must not redraw there.
            if self._is_replayed:
                self._drew_keys = frozenset()
            elif self._drew_keys and draws_keys is False:
                self._drew_keys |= {False}

    def drew_keys(self) -> bool | None:
        """Says whether the call that this one repeats drew keys, or gives None if there is none."""
        if not self._drew_keys or not private.is_in_backward():
            return None
        self._is_replayed = True
        if len(self._drew_keys) > 1:
            raise CheckpointError(
                "A patched module with dropout was captured in some of the reentrant checkpoints "
                "before this backward pass, and not in others, so their masks cannot be repeated. "
                "Pass use_reentrant=False, or remove the cause that the patch's report gives."
            )
        return True in self._drew_keys


@contextlib.contextmanager
def redrawing() -> Iterator[None]:
    """Has a module's own code draw the masks that its graph drew."""
    thread.is_redrawing = True
    try:
        with KeyedDropouts():
            yield
    finally:
        thread.is_redrawing = False
