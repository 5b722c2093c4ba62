"""Replays a call's forward and backward passes, as one node of autograd's graph.

The saved tensors stay where the forward pass wrote them. A forward pass may be replayed only if
every lease in its pool was also allocated when it was recorded, for then torch's allocator kept
their memory apart. The backward pass is recorded when it first runs. One that the recording does
not serve computes the forward pass again, op by op.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.autograd.graph import get_gradient_edge

from normcupy._frameworks.torch import private
from normcupy._frameworks.torch.private import replay as switches
from normcupy.torch._replay import cuda
from normcupy.torch._replay.interface import Interface, NotReplayable
from normcupy.torch._replay.pools import Pool, Store
from normcupy.torch._replay.recording import Recorded, Run, require_own_memory, with_own_inputs

with torch.inference_mode(False):  # The first call may import this module in that mode.
    _NOTHING = torch.empty(0, device="cpu")


class Owner(Protocol):
    run: Run
    interface: Interface
    store: Store

    def failed(self, error: BaseException) -> None: ...

    def reject(self, recording: "Training") -> None: ...


def settings(device_type: str) -> tuple[Any, ...]:
    """Gives the switches that a recording freezes. Autocast's dtype and attention's come first."""
    casts = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    return casts, switches.attention_settings(), switches.precision_settings()


@contextlib.contextmanager
def _as_before(device: torch.device, before: tuple[Any, ...], state: Any) -> Iterator[None]:
    """Restores what a forward pass ran under, so that it draws the same masks again. Leaving
    inference mode also switches gradients on."""
    (casts, attention, _), generator = before, cuda.generator_of(device)
    attention_now, state_now = switches.attention_settings(), generator.get_state()
    switches.set_attention_settings(*attention)
    generator.set_state(state)
    try:
        autocast = torch.autocast(device.type, casts or None, bool(casts))
        with torch.inference_mode(False), autocast, switches.outside_batched_gradients():
            yield
    finally:
        switches.set_attention_settings(*attention_now)
        generator.set_state(state_now)


def _history(tensor: torch.Tensor) -> set[Any]:
    """Gives the nodes that a gradient of this tensor reaches, with those of the leaves."""
    found, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += (each for each, _ in node.next_functions)
    return found


def _require_one_node(
    results: Sequence[torch.Tensor], histories: Sequence[set[Any]], arguments: set[Any]
) -> None:
    """Refuses results that autograd could tell from those of a single op. `arguments` has the nodes
    of the inputs that may have histories of their own."""
    for result, history in zip(results, histories, strict=True):
        for other in histories:
            shares_an_op = any(node.next_functions for node in history & other)
            if other is not history and (result.grad_fn in other or not shares_an_op):
                raise NotReplayable(
                    "one of its results feeds another, or has nothing in common with it. If those "
                    "are a cache's keys and values, train with use_cache=False"
                )
    if len({frozenset(history & arguments) for history in histories}) > 1:
        raise NotReplayable("its results do not all depend on the same arguments")


def _needs_unchanged(weights: Sequence[torch.Tensor], nodes: set[Any]) -> list[bool]:
    """Says of each weight whether a backward pass may read it. The others may be updated between
    the passes, as DDP does to all buffers."""
    saved = switches.saved_memory(nodes)
    return [saved is None or each.untyped_storage().data_ptr() in saved for each in weights]


class _Lease:
    """A lease keeps other recordings off a forward pass's saved tensors."""

    def __init__(self, recording: "Training", inputs: Sequence[Any], history: Any) -> None:
        self.recording, self.is_over = recording, False
        # The call that made the recording still has autograd's graph of it, and so its memory.
        self.history, self.is_allocated = history, history is not None
        self.weights = [inputs[place] for place in recording.interface.in_place]
        self.marks = self.marks_now()
        self.on_host = [inputs[place] for place in recording.interface.on_host]
        self.state = cuda.generator_of(recording.interface.device).get_state()

    def marks_now(self) -> list[int]:
        saved = itertools.compress(self.weights, self.recording.is_saved)
        return [*map(torch.Tensor.data_ptr, self.weights), *map(private.version_of, saved)]

    def begin(self) -> torch.Tensor:
        """Gives a tensor to save. The lease ends when autograd frees that."""
        self.recording.pool.leases[self.recording.name] = self
        self._watch = weakref.ref(token := _NOTHING.detach(), self._end)
        return token

    def _end(self, _: Any) -> None:
        self.is_over = True
        del self.recording.pool.leases[self.recording.name], self._watch
        self.history, self.weights = None, []


class Training:
    """This is the recording of a call that has a backward pass. Its first replay must follow at
    once."""

    def __init__(self, owner: Owner, inputs: Sequence[Any], pool: Pool) -> None:
        self.interface = interface = owner.interface
        self.pool, self.name, self._owner = pool, object(), weakref.ref(owner)
        if not torch.is_grad_enabled():
            raise NotReplayable("it switches gradients on")
        tensors = interface.copied + interface.in_place

        def call(*own: torch.Tensor) -> Sequence[Any]:
            results = owner.run(*(given := with_own_inputs(interface, inputs, own)))
            require_own_memory(given, results)
            places = [p for p, each in enumerate(results) if getattr(each, "requires_grad", False)]
            histories = [_history(results[place]) for place in places]
            nodes = set[Any]().union(*histories)
            leaves = {
                p: get_gradient_edge(given[p]).node for p in tensors if given[p].requires_grad
            }
            arguments = {node for p, node in leaves.items() if p in interface.copied}
            _require_one_node([results[place] for place in places], histories, arguments)
            # An edge to any other input would run its hooks, and free its history.
            self._learned = [place for place, node in leaves.items() if node in nodes]
            self.is_saved = _needs_unchanged([inputs[p] for p in interface.in_place], nodes)
            self._differentiable = places
            edges = [get_gradient_edge(results[place]) for place in places]
            self._history: Any = edges, [given[place] for place in self._learned]
            return results

        given = [inputs[place] for place in interface.copied]
        self._forward = Recorded(call, given, interface.device, pool.forward)
        self._beside = frozenset([*pool.leases])
        self._settings = settings(interface.device.type)
        self._backward: Recorded | None = None
        self._backward_key: Any = None

    def is_free(self) -> bool:
        return self._beside.issuperset(self.pool.leases)

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        lease, self._history = _Lease(self, inputs, self._history), None
        interface = self.interface
        copied = [inputs[place] for place in interface.copied]
        with torch.no_grad():
            results = self._forward.replay(copied)
        saved = (lease.begin(), *copied, *lease.weights)
        outputs = tuple([results[place] for place in self._differentiable])
        learned = [inputs[place] for place in self._learned]
        outputs = _record(*learned, ((self._owner(), lease), saved, outputs))
        for place, each in zip(self._differentiable, outputs, strict=True):
            results[place] = each
        return results

    def _record_backward(self, history: Any, cotangents: Sequence[Any]) -> Recorded:
        edges, leaves = history
        used = [edge for edge, each in zip(edges, cotangents, strict=True) if each is not None]

        def call(*own: torch.Tensor) -> Sequence[Any]:
            # Another thread would not be recording, and would run other nodes meanwhile.
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(used, leaves, own, retain_graph=True, allow_unused=True)

        # A sum's cotangent is expanded, and its slot would have no room for another.
        given = [torch.empty_like(each) for each in cotangents if each is not None]
        self._strides = [each.stride() for each in given]
        return Recorded(call, given, self.interface.device, self.pool.backward)

    def _replay_backward(self, owner: Owner, lease: _Lease, cotangents: Sequence[Any]) -> Any:
        """Gives the gradients, or None if no recording can."""
        device, given = self.interface.device, [each for each in cotangents if each is not None]
        if (
            lease.is_over
            or not given
            or torch.is_grad_enabled()
            or torch.is_inference_mode_enabled()
            or not all(map(_is_ordinary, given))
            or private.is_intercepted()
            or cuda.stream_of(device) is None
            or lease.marks != lease.marks_now()
        ):
            return None
        key = [each is None for each in cotangents], settings(device.type)
        with owner.store.lock:
            if self._backward is None and lease.is_allocated and not self.pool.is_spoilt:
                try:
                    self._backward = self._record_backward(lease.history, cotangents)
                    self._backward_key = key
                except BaseException as error:
                    owner.failed(error)
            if not self._backward or key != self._backward_key:
                return None
            return self._backward.replay([*map(_with_strides, given, self._strides)])

    def _recompute(self, run: Run, lease: _Lease, saved: Sequence[Any], cotangents: Any) -> Any:
        interface = self.interface
        places = interface.copied + interface.in_place + interface.on_host
        inputs = dict(zip(places, (*saved, *lease.on_host), strict=True))
        with _as_before(interface.device, self._settings, lease.state):
            # Gradients stop at these views, so that the inputs' own hooks do not run twice.
            # A weight may have been frozen since.
            inputs |= {p: inputs[p].view_as(inputs[p]).requires_grad_() for p in self._learned}
            results = run(*(inputs[place] for place in range(len(inputs))))
        pairs = zip(self._differentiable, cotangents, strict=True)
        used = {place: each for place, each in pairs if each is not None}
        return torch.autograd.grad(
            [results[place] for place in used],
            [inputs[place] for place in self._learned],
            [*used.values()],
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )

    def backward(self, ctx: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        owner, lease = ctx.backward_state
        if all(each is None for each in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        found = self._replay_backward(owner, lease, cotangents)
        if found is None:
            # Autograd raises here if the tensors have been freed or updated in place.
            saved = ctx.saved_tensors[1:]
            owner.reject(self)
            found = self._recompute(owner.run, lease, saved, cotangents)
        return *found, None


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and switches.holds_its_values(tensor)


def _backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    return ctx.backward_state[1].recording.backward(ctx, cotangents)


_record = private.recorder(_backward)
