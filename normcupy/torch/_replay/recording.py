"""One CUDA graph, and the recording of a call that has no backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from normcupy.torch._replay import cuda
from normcupy.torch._replay.interface import Interface, NotReplayable
from normcupy.torch._replay.pools import Pool
from normcupy.torch._replay.slots import Slots, empty_like

Run = Callable[..., Sequence[Any]]


class Recorded:
    """This holds the kernels of one call of a function, which is given tensors like `given` and
    returns a sequence of tensors and constants."""

    def __init__(
        self, run: Run, given: list[torch.Tensor], device: torch.device, pool: Any
    ) -> None:
        if any(each.is_conj() or each.is_neg() for each in given):
            raise NotReplayable("it is given a tensor that is conjugated")

        def call() -> tuple[list[torch.Tensor], Sequence[Any]]:
            own = [*map(empty_like, given)]
            return own, run(*own)

        # Autocast's cache would keep its casts in the pool, and a replay would not renew them.
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            (own, results), self._graph = cuda.record(call, device, pool.handle)
        finally:
            torch.set_autocast_cache_enabled(caches)
        pool.hold(self._graph)
        self._places = [p for p, each in enumerate(results) if isinstance(each, torch.Tensor)]
        self._constants = [None if p in self._places else each for p, each in enumerate(results)]
        with torch.no_grad():
            self.inputs, self._outputs = Slots(own), Slots([results[p] for p in self._places])

    def replay(self, given: list[torch.Tensor]) -> list[Any]:
        """Gives results that have memory of their own. Call it with gradients switched off."""
        self.inputs.fill(given)
        self._graph.replay()
        results = [*self._constants]
        for place, each in zip(self._places, self._outputs.copies(), strict=True):
            results[place] = each
        return results


def with_own_inputs(interface: Interface, inputs: Sequence[Any], own: Sequence[Any]) -> list[Any]:
    """Gives the inputs to record with. They are new leaves, so that neither autograd nor autocast
    ties the recording to the caller's tensors."""
    found = [*inputs]
    weights = (inputs[place] for place in interface.in_place)
    for place, each in zip(interface.copied + interface.in_place, (*own, *weights), strict=True):
        found[place] = each.detach()
        if inputs[place].requires_grad:
            found[place].requires_grad_()
    return found


def require_own_memory(inputs: Sequence[Any], results: Sequence[Any]) -> None:
    """Refuses results that share memory with each other or with an input. Copies would not."""

    def memory(values: Sequence[Any]) -> list[int]:
        tensors = (each for each in values if isinstance(each, torch.Tensor) and each.numel())
        return [each.untyped_storage().data_ptr() for each in tensors]

    own = memory(results)
    if len({*own} - {*memory(inputs)}) < len(own):
        raise NotReplayable("one of its results is a view of an input or of another result")


class Inference:
    """This is the recording of a call that has no backward pass."""

    def __init__(self, run: Run, interface: Interface, inputs: Sequence[Any], pool: Pool) -> None:
        def call(*own: torch.Tensor) -> Sequence[Any]:
            results = run(*(given := with_own_inputs(interface, inputs, own)))
            require_own_memory(given, results)
            return results

        self.pool, self._copied = pool, interface.copied
        given = [inputs[place] for place in interface.copied]
        self._recorded = Recorded(call, given, interface.device, pool.forward)
        self._written_slots = [(k, p) for k, p in enumerate(self._copied) if p in interface.written]
        self._written_in_place = [p for p in interface.written if p in interface.in_place]

    def is_free(self) -> bool:
        return True

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        with torch.no_grad():
            results = self._recorded.replay([inputs[place] for place in self._copied])
            for slot, place in self._written_slots:
                self._recorded.inputs.copy_back(slot, inputs[place])
        if self._written_in_place:
            torch.autograd.graph.increment_version([inputs[p] for p in self._written_in_place])
        return results
