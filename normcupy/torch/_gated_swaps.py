"""Recognises gated MLPs, and the gates of mixture-of-experts layers."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from normcupy import activations
from normcupy._options import PACKINGS
from normcupy.torch import _probe
from normcupy.torch._probe import Swap, Unrecognised

_PROBE_WIDTH = 16
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Gate(NamedTuple):
    function: str
    options: tuple[tuple[str, Any], ...]
    attributes: tuple[tuple[str, str], ...] = ()  # options that are read from the module

    def __call__(self, module: Any, *halves: Any) -> Any:
        read = {option: getattr(module, name) for option, name in self.attributes}
        return getattr(activations, self.function)(*halves, **dict(self.options), **read)

    def describe(self, module: nn.Module) -> str:
        options = (
            *self.options,
            *((option, getattr(module, name)) for option, name in self.attributes),
        )
        return f"{self.function}({', '.join(f'{key}={value}' for key, value in options)})"


def _gates(module: nn.Module, packed: bool) -> Iterator[_Gate]:
    numbers = [name for name, value in vars(module).items() if isinstance(value, int | float)]
    limits, alphas = ([((o, name),) for name in numbers if o in name] for o in ("limit", "alpha"))
    for packing in [(("packing", each),) for each in PACKINGS] if packed else [()]:
        for limit, alpha, offset in itertools.product(
            [*limits, ()], [*alphas, ()], [(), (("up_offset", 1),)]
        ):
            yield _Gate("swiglu", packing + offset, limit + alpha)
        yield _Gate("geglu", (("approximate", "tanh"), *packing))
        yield _Gate("geglu", (("approximate", "none"), *packing))
        yield _Gate("reglu", packing)


class _Mlp(NamedTuple):
    inward: tuple[str, ...]  # the gate's projection and up's, or the packed one
    gate: _Gate
    onward: tuple[str, ...]  # the children that follow, in order
    widens: str | None = None  # T5 casts its input for a projection that is kept in float32

    def __call__(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return NotImplemented
        hidden = self.gate(module, *[getattr(module, name)(args[0]) for name in self.inward])
        for name in self.onward:
            child = getattr(module, name)
            if name == self.widens and getattr(child.weight, "dtype", None) in _FLOATS:
                hidden = hidden.to(child.weight.dtype)
            hidden = child(hidden)
        return hidden


def _children(module: nn.Module) -> tuple[list[str], list[str], tuple[str, ...]]:
    """The names of the projections, of the dropouts and of the rest."""
    children = dict(module.named_children())
    projections = [name for name, child in children.items() if _probe.is_projection(child)]
    dropouts = [name for name, child in children.items() if isinstance(child, nn.Dropout)]
    return (
        projections,
        dropouts,
        tuple(name for name in children if name not in projections + dropouts),
    )


def is_mlp_candidate(module: nn.Module) -> bool:
    """Only projections, dropout and an activation, with widths that a gate would explain."""
    projections, dropouts, rest = _children(module)
    if (
        not projections
        or module._parameters
        or len(dropouts) > 1
        or len(rest) > 1
        or _probe.is_projection(module)
    ):
        return False
    if any(next(getattr(module, name).parameters(), None) is not None for name in rest):
        return False
    arguments = list(inspect.signature(type(module).forward).parameters.values())[2:]
    if any(a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD for a in arguments):
        return False
    inner = [getattr(module, name) for name in projections]
    if len(inner) == 1:
        return "glu" in type(module).__name__.lower()
    return len(inner) in (2, 3) and any(
        sum(other.out_features for other in inner if other is not last)
        == 2 * getattr(last, "in_features", 0)
        for last in inner
    )


def recognise_mlp(module: nn.Module) -> Swap:
    projections, dropouts, rest = _children(module)
    twin = _probe.twin(module)

    def swaps() -> Iterator[Swap]:
        for order in itertools.permutations(projections):
            inward, outward = (order, ()) if len(order) == 1 else (order[:-1], order[-1:])
            for onward in dict.fromkeys([(*dropouts, *outward), (*outward, *dropouts)]):
                for gate in _gates(twin, packed=len(inward) == 1):
                    yield Swap(_Mlp(inward, gate, onward), gate.describe(twin), rest)

    x = _probe.samples(3, _PROBE_WIDTH)
    swap = _probe.first_match(twin, type(twin).forward, [x], swaps())
    if swap is None:
        raise Unrecognised("no gated activation of ours gives its results")
    mlp: Any = swap.function
    for name in set(mlp.onward) & set(projections):
        getattr(twin, name).double()
        if _probe.attempt(type(twin).forward, twin, x) is not None:
            swap = swap._replace(function=mlp._replace(widens=name))
    return swap


def is_experts_candidate(module: nn.Module) -> bool:
    return hasattr(type(module), "_apply_gate")


def _apply_gate(gate: _Gate, module: Any, *args: Any, **kwargs: Any) -> Any:
    return gate(module, *args) if len(args) == 1 and not kwargs else NotImplemented


def recognise_experts(module: nn.Module) -> Swap:
    twin: Any = _probe.twin(module)
    absorbed = tuple(name for name, _ in module.named_children())
    swaps = (
        Swap(functools.partial(_apply_gate, gate), gate.describe(twin), absorbed)
        for gate in _gates(twin, packed=True)
    )
    swap = _probe.first_match(
        twin, type(twin)._apply_gate, [_probe.samples(4 * _PROBE_WIDTH)], swaps
    )
    if swap is None:
        raise Unrecognised("no gated activation of ours gives its results")
    return swap
