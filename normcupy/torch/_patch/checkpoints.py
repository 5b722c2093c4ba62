"""Makes a checkpoint's second pass take the path of its first.

A non-reentrant checkpoint matches the tensors that its passes save by their order, and a graph
saves others than the module's own code does. So the first pass notes what each call ran, and later
passes run just that. Only the innermost checkpoint sees what is saved. A reentrant one's first
pass saves nothing, so its passes may take any paths, as long as they draw the same masks.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import CheckpointError

from normcupy._frameworks.torch.private import capture as private
from normcupy._frameworks.torch.private import saved_tensor_hooks
from normcupy.torch._patch import subclass

_NOTES = "normcupy_notes"


class FirstPass:
    """A first pass notes what each call ran: a graph with its substitutions, or None for the
    module's own code. Calls are filed under a key that a module shares with its copies, since each
    pass may make copies of its own."""

    def __init__(self) -> None:
        self.calls: dict[object, list[Any]] = defaultdict(list)
        self._stand_ins: list[tuple[weakref.ref[nn.Module], Any]] = []

    def note_call(self, key: object) -> None:
        self.calls[key].append(None)

    def note_graph(self, key: object, module: nn.Module, how: Any) -> None:
        self.calls[key][-1] = how
        self._stand_ins.append((weakref.ref(module), subclass.stand_ins_of(module)))

    def require_same_patch(self) -> None:
        for reference, stand_in in self._stand_ins:
            if (module := reference()) is not None and subclass.stand_ins_of(
                module
            ) is not stand_in:
                raise CheckpointError(
                    "A module was unpatched or patched again between the two passes of a "
                    "checkpoint, so the second cannot repeat the first. Call patch or unpatch "
                    "after the backward pass."
                )


class LaterPass:
    def __init__(self, first: FirstPass | None) -> None:
        calls = first.calls if first else {}
        self._calls: dict[object, Iterator[Any]] = {key: iter(each) for key, each in calls.items()}

    def next_call(self, key: object) -> Any:
        """Gives what this module's next call ran in the first pass. A module that was patched after
        that pass ran its own code there."""
        return next(self._calls.get(key, iter(())), None)


def current_pass(pack_hook: Any) -> FirstPass | LaterPass | None:
    """Gives the notes of the pass that has this pack hook, or None if the hook is no checkpoint's.
    Each pass has a hook of its own, so the notes are kept on it."""
    if notes := getattr(pack_hook, _NOTES, None):
        return notes
    if not (found := private.checkpoint_pass(pack_hook)):
        return None
    checkpoint, is_later = found
    if is_later:
        notes = LaterPass(getattr(checkpoint, _NOTES, None))
    else:
        setattr(checkpoint, _NOTES, notes := FirstPass())
        private.before_recomputing(checkpoint, notes.require_same_patch)
    setattr(pack_hook, _NOTES, notes)
    return notes


def needs_torchs_masks() -> bool:
    """Whether this call may be one of two passes that no notes tie together. Either may run the
    module's own code, so both must draw its dropout masks. A reentrant checkpoint runs its first
    pass in an autograd.Function, and its second in a backward pass."""
    if private.is_in_custom_function() or private.is_in_backward():
        return True
    saving = saved_tensor_hooks()
    return bool(saving) and current_pass(saving[0]) is None
