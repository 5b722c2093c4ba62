"""A matched region as it runs: it takes a call only where our op gives the original's result."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from normcupy._frameworks.cache import LAYOUTS_KEPT
from normcupy._frameworks.torch import private, storage
from normcupy.torch._modules import WIDENED_BY_AUTOCAST
from normcupy.torch._regions.direct import OneCall

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Beside the norms, CUDA's autocast runs these in float32.
_WIDENED = WIDENED_BY_AUTOCAST | {
    (name, "cuda") for name in ("pow", "rsqrt", "reciprocal", "normalize")
}
_SIZES_KEPT = 256
_is_nested = operator.attrgetter("is_nested")
# A test of tensors, what picks those out of the operands, the sizes, and what runs for them.
_Prepared = tuple[Callable[..., bool], Callable[..., Any], Sequence[Any], Callable[..., Any] | str]


class Step(NamedTuple):
    """One node, as far as dtypes go. Values are numbered: the operands, and then the steps."""

    name: str
    inputs: tuple[int, ...]  # the result has their common dtype; of a cast, (source, like)
    dtype: torch.dtype | None = None  # of a cast that names one


class Dtypes(NamedTuple):
    result: torch.dtype
    values: Sequence[Any]
    roundings: Sequence[torch.dtype]  # of the casts that lose precision
    foreign: bool  # whether one is to a dtype that our ops do not have


class Fused(Protocol):
    def prepare(self, dtypes: Dtypes, *operands: Any) -> Callable[..., Any] | str:
        """A function that takes operands like these and ignores any more, or why there is none."""

    def describe(self, dtypes: Dtypes) -> str: ...


class Pattern(NamedTuple):
    """What a matcher found."""

    fused: Callable[[Mapping[Any, int]], Fused]  # takes the number of each node's value
    tensors: tuple[Any, ...]  # the nodes that it reads, x first, and None for absent ones
    sizes: tuple[Any, ...] = ()  # further operands: tuples of numbers or of their nodes


def infer_dtypes(steps: Sequence[Step], given: Sequence[Any], autocast: str | None) -> Dtypes:
    """Follows torch's promotion through a region. `autocast` is the device type, if that is on."""
    values, roundings, foreign = list(given), [], False
    for name, inputs, dtype in steps:
        source = values[inputs[0]]
        if name == "cast":
            dtype = dtype or values[inputs[1]]
            if dtype not in _FLOATS:
                dtype, foreign = source, True
            elif torch.promote_types(source, dtype) != dtype:
                roundings.append(dtype)
        else:
            dtype = torch.float32 if (name, autocast) in _WIDENED else source
            for each in inputs:
                dtype = torch.promote_types(dtype, values[each])
        values.append(dtype)
    return Dtypes(values[-1], values, roundings, foreign)


def _is_ordinary(tensor: Any) -> bool:
    """torch's own subclasses (fake tensors, DTensors) mean by each op what a plain tensor does."""
    return (
        isinstance(tensor, torch.Tensor)
        and (type(tensor) in _PLAIN or type(tensor).__module__.startswith("torch."))
        and not tensor.is_nested
        and tensor.layout == torch.strided
    )


def _add(by_size: dict[int, list[Any]], size: int, entry: Any) -> None:
    if len(by_size) >= _SIZES_KEPT:
        by_size.clear()
    by_size[size] = [entry, *by_size.get(size, ())][:LAYOUTS_KEPT]


class Region:
    """Called with its operands, it gives its result, or a string that says why it cannot."""

    def __init__(self, fused: Fused, steps: Sequence[Step], counts: tuple[int, int]) -> None:
        """The operands are so many tensors, so many sizes, and tensors whose dtype is read."""
        self._fused, self._steps = fused, tuple(steps)
        self._tensors, self._taken = counts[0], sum(counts)
        self._sizes = slice(self._tensors, self._taken)
        self._prepared: dict[int, list[_Prepared]] = {}  # by x's size
        self._launchers: dict[int, list[Any]] = {}

    def describe(self, operands: int) -> str:
        return self._fused.describe(infer_dtypes(self._steps, [torch.bfloat16] * operands, None))

    def __call__(self, *operands: Any) -> Any:
        run: Any
        if is_dynamo_compiling() or type(operands[0]) not in _PLAIN:
            run = self._prepare(operands)
            return run if type(run) is str else run(*operands)
        size, given_sizes = operands[0].numel(), operands[self._sizes]
        for launcher, arrays_of, sizes in self._launchers.get(size, ()):
            if given_sizes == sizes and (found := launcher(arrays_of((*operands, None)), None)):
                return found[0]
        for matches, tensors_of, sizes, run in self._prepared.get(size, ()):  # noqa: B007
            tensors = tensors_of(operands)
            if True not in map(_is_nested, tensors) and matches(*tensors) and given_sizes == sizes:
                break
        else:
            run = self._prepare(operands)
            self._remember(operands, run)
        if type(run) is not OneCall:
            return run if type(run) is str else run(*operands)
        if private.PRESENT and (direct := run.launcher(operands)):
            _add(self._launchers, size, (*direct, given_sizes))
            launcher, arrays_of = direct
            if found := launcher(arrays_of((*operands, None)), None):
                return found[0]
        return run(*operands)

    def _remember(self, operands: Sequence[Any], run: Callable[..., Any] | str) -> None:
        """torch's guards compare all that preparing reads of plain tensors, autocast included."""
        places = [i for i, each in enumerate(operands) if isinstance(each, torch.Tensor)]
        tensors = [operands[place] for place in places]
        distinct = len(set(map(id, tensors))) == len(tensors)
        if private.PRESENT and distinct and all(map(storage.is_plain, tensors)):
            tensors_of = operator.itemgetter(*places if len(places) > 1 else [slice(1)])
            entry = private.tensor_guards(*tensors), tensors_of, operands[self._sizes], run
            _add(self._prepared, operands[0].numel(), entry)

    def _prepare(self, operands: Sequence[Any]) -> Callable[..., Any] | str:
        tensors = [each for each in operands[: self._tensors] if each is not None]
        if not all(_is_ordinary(each) and each.dtype in _FLOATS for each in tensors):
            return "an operand is not a dense float tensor"
        device = tensors[0].device
        if device.type not in ("cpu", "cuda") or any(each.device != device for each in tensors):
            return "its operands are not on one CPU or CUDA device"

        given = [each.dtype if isinstance(each, torch.Tensor) else None for each in operands]
        autocast = device.type if torch.is_autocast_enabled(device.type) else None
        dtypes = infer_dtypes(self._steps, given, autocast)
        if dtypes.foreign:
            return "it casts to a dtype that our ops do not have"
        stored = [dtypes.result, *[each.dtype for each in tensors]]
        if torch.float64 in dtypes.values[len(given) :] and torch.float64 not in stored:
            return "it computes in float64"
        return self._fused.prepare(dtypes, *operands[: self._taken])


def rounds_only_to(dtypes: Dtypes, *allowed: torch.dtype) -> bool:
    """Skipping a cast to the result's dtype only spares an error that the result has anyway.
    Any other that loses precision is part of the formula."""
    return all(each == dtypes.result or each in allowed for each in dtypes.roundings)


ROUNDS_ON_THE_WAY = "it rounds to a narrower dtype on the way"
