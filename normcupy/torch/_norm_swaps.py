"""Recognises a module as one of the row norms, whatever it is called."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from normcupy import norms
from normcupy.torch import _modules, _probe
from normcupy.torch._probe import Swap, Unrecognised

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WIDTH_IF_UNKNOWN = 48
_TORCHS_OWN = {
    nn.RMSNorm.forward: Swap(_modules.rms_forward, "rms_norm"),
    nn.LayerNorm.forward: Swap(_modules.layer_forward, "layer_norm"),
    nn.GroupNorm.forward: Swap(_modules.group_forward, "group_norm"),
}


class _Formula(NamedTuple):
    centered: bool
    eps: str | float  # an attribute's name, or a value written into the module's code
    weight: str | None
    weight_offset: float
    span: str  # "last" axis, all the "weight"'s axes, "channels", or "groups" of `group_size`
    gate_position: Any

    def __call__(
        self, module: Any, x: Any, gate: Any = None, dtype: Any = None, rounding: Any = "once"
    ) -> Any:
        weight = getattr(module, self.weight) if self.weight else None
        operands = [x, weight, getattr(module, "bias", None), gate]
        axis: Any = -1
        if self.span == "weight":
            axis = tuple(range(-weight.ndim, 0))  # type: ignore[union-attr]
        elif self.span == "channels":
            axis = 1
            operands[1:3] = [
                p if p is None else p.reshape(-1, *[1] * (x.ndim - 2)) for p in operands[1:3]
            ]
        elif self.span == "groups":
            operands = [
                t if t is None else t.unflatten(-1, (-1, module.group_size)) for t in operands
            ]
        y = (norms.layer_norm if self.centered else norms.rms_norm)(
            *operands[:3],
            axis=axis,
            eps=getattr(module, self.eps) if isinstance(self.eps, str) else self.eps,
            weight_offset=self.weight_offset,
            rounding=rounding,
            gate=operands[3],
            gate_position=self.gate_position,
            dtype=dtype,
        )
        return y.flatten(-2) if self.span == "groups" else y


def _forward(formulas: Any, conventions: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Covers only the ranks and dtypes on which the original was seen to agree."""
    if not 0 < len(args) < 3 or (kwargs and (len(args) > 1 or list(kwargs) != ["gate"])):
        return NotImplemented
    x, gate = args[0], args[1] if len(args) > 1 else kwargs.get("gate")
    gated = gate is not None
    if not isinstance(x, torch.Tensor) or (gated and getattr(gate, "shape", None) != x.shape):
        return NotImplemented
    formula = formulas.get((x.ndim, gated))
    if formula is None:
        return NotImplemented
    weight_dtype = getattr(module, formula.weight).dtype if formula.weight else x.dtype
    autocast = x.is_cuda and torch.is_autocast_enabled("cuda")
    convention = conventions.get((gated, x.dtype, weight_dtype, autocast))
    return NotImplemented if convention is None else formula(module, x, gate, *convention)


def _candidates(module: nn.Module, weight: str | None, gated: bool) -> Iterator[_Formula]:
    named = [k for k, value in vars(module).items() if "eps" in k and isinstance(value, float)]
    spans = [
        "last",
        "channels",
        *["groups"] * hasattr(module, "group_size"),
        *["weight"] * bool(weight),
    ]
    for span, eps, centered, offset, position in itertools.product(
        spans,
        [*named, 1e-5, 1e-6],
        (False, True),
        (0.0, 1.0) if weight else (0.0,),
        ("after", "before") if gated else ("after",),
    ):
        yield _Formula(centered, eps, weight, offset, span, position)  # type: ignore[arg-type]


class _AsCudaAutocast(torch.overrides.TorchFunctionMode):
    """On the CPU, widens what CUDA's autocast would, of the functions that norms are made of."""

    _WIDENED = frozenset(("pow", "__pow__", "rsqrt", "reciprocal", "sum", "norm", "normalize")) | {
        name for name, device in _modules.WIDENED_BY_AUTOCAST if device == "cuda"
    }

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widen(value: Any) -> Any:
            return value.float() if isinstance(value, torch.Tensor) else value

        kwargs = kwargs or {}
        if getattr(function, "__name__", None) in self._WIDENED:
            return function(
                *map(widen, args), **{key: widen(value) for key, value in kwargs.items()}
            )
        return function(*args, **kwargs)


def _conventions(twin: nn.Module, formula: _Formula, shape: Any, gated: bool) -> dict[Any, Any]:
    """The result dtype and the rounding, for each pair of dtypes that the original takes."""
    found = {}
    inputs = [_probe.random(4, *shape) for _ in range(1 + gated)]
    for x_dtype, weight_dtype, autocast in itertools.product(_DTYPES, _DTYPES, (False, True)):
        cast: Any = copy.copy(twin)
        cast._parameters = {
            k: p if p is None else p.to(weight_dtype) for k, p in twin._parameters.items()
        }
        x, gate = [*(tensor.to(x_dtype) for tensor in inputs), None][:2]
        with _AsCudaAutocast() if autocast else contextlib.nullcontext():
            theirs = _probe.attempt(type(twin).forward, cast, x, *[gate] * gated)
        if theirs is None:
            continue
        ours = {r: formula(cast, x, gate, theirs.dtype, r) for r in ("once", "stepwise")}
        rounding = min(ours, key=lambda r: float((ours[r] - theirs).detach().float().norm()))
        if x_dtype == weight_dtype == theirs.dtype == torch.float32:
            rounding = "once"  # the two are the same
        if _probe.close(ours[rounding], theirs, 2 * torch.finfo(torch.bfloat16).eps):
            found[gated, x_dtype, weight_dtype, autocast] = theirs.dtype, rounding
    return found


def _describe(
    module: nn.Module, formula: _Formula, conventions: dict[Any, Any], gated: bool
) -> str:
    eps = getattr(module, formula.eps) if isinstance(formula.eps, str) else formula.eps
    _, rounding = conventions.get((gated, torch.bfloat16, torch.bfloat16, False), (None, "once"))
    options = [
        f"eps={eps:g}",
        *["weight_offset=1"] * bool(formula.weight_offset),
        *["rounding=stepwise"] * (rounding == "stepwise"),
        *[f"gate {formula.gate_position}"] * gated,
        *[f"over {formula.span}"] * (formula.span in ("channels", "groups")),
    ]
    return f"{'layer' if formula.centered else 'rms'}_norm({', '.join(options)})"


def is_candidate(module: nn.Module) -> bool:
    named = any("norm" in kind.__name__.lower() for kind in type(module).__mro__)
    has_eps = any("eps" in key for key in vars(module))
    return (named or has_eps) and not module._modules


def recognise(module: nn.Module) -> Swap:
    if type(module).forward in _TORCHS_OWN:
        return _TORCHS_OWN[type(module).forward]
    twin = _probe.twin(module)
    names = [name for name, _ in twin.named_parameters() if name != "bias"]
    if len(names) > 1:
        raise Unrecognised("it has more parameters than a weight and a bias")
    weight = names[0] if names else None
    row = (
        tuple(getattr(twin, weight).shape)
        if weight
        else getattr(twin, "normalized_shape", (_WIDTH_IF_UNKNOWN,))
    )
    row = (row,) if isinstance(row, int) else tuple(row)

    formulas: dict[tuple[int, bool], _Formula] = {}
    conventions: dict[Any, Any] = {}
    description = None
    for gated in (False, True):
        candidates = list(_candidates(twin, weight, gated))
        for extra in range(4):
            others = (2, 3, 5)[:extra]
            for shape in ((*others, *row), (*row, *others)):
                arguments = [
                    _probe.samples(*shape),
                    *[3 * _probe.random(*_probe.samples(*shape).shape)] * gated,
                ]
                swaps = (Swap(formula, "") for formula in candidates)
                if swap := _probe.first_match(twin, type(twin).forward, arguments, swaps):
                    formula: Any = swap.function
                    if not any(was_gated == gated for _, was_gated in formulas):
                        conventions |= _conventions(twin, formula, shape, gated)
                        description = _describe(twin, formula, conventions, gated)
                    formulas[len(shape) + 1, gated] = formula
                    candidates.sort(key=lambda candidate: candidate != formula)
                    break
    if description is None:
        raise Unrecognised("no norm of ours gives its results")
    return Swap(functools.partial(_forward, formulas, conventions), description)
