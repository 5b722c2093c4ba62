"""patch and unpatch. A patched module keeps its class and state; only its `forward` is shadowed."""

import copy
import inspect
import types
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from normcupy.torch import _diffusion_swaps, _gated_swaps, _modules, _norm_swaps, _probe
from normcupy.torch._probe import Swap, Unrecognised

# Which modules are worth a probe, the method to replace, and the probe.
_KINDS: tuple[tuple[Callable[[Any], bool], str, Callable[[Any], Swap]], ...] = (
    (_gated_swaps.is_experts_candidate, "_apply_gate", _gated_swaps.recognise_experts),
    (_norm_swaps.is_candidate, "forward", _norm_swaps.recognise),
    (_diffusion_swaps.is_resnet_candidate, "forward", _diffusion_swaps.recognise_resnet),
    (_diffusion_swaps.is_ada_candidate, "forward", _diffusion_swaps.recognise_ada),
    (_gated_swaps.is_mlp_candidate, "forward", _gated_swaps.recognise_mlp),
)


@dataclass(repr=False)
class PatchReport:
    """By module name: what now runs in each `replaced` module, and why each in `left` was left."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    _classes: dict[str, str] = field(default_factory=dict, init=False, compare=False)

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("Replaced", self.replaced), ("Left alone", self.left)):
            lines.append(f"{title}: {len(entries)}")
            counts = Counter(
                (self._classes.get(name, name), text) for name, text in entries.items()
            )
            lines += [f"  {count:4} x {kind}: {text}" for (kind, text), count in counts.items()]
        return "\n".join(lines)


class _Patched(_probe.Replacement):
    """Stands in for one method of one module."""

    def __init__(self, module: nn.Module, method: str, swap: Swap) -> None:
        self.module, self.method = module, method
        self.function = swap.function
        self.absorbed = tuple((name, type(getattr(module, name))) for name in swap.absorbed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        for name, kind in self.absorbed:
            child = getattr(module, name)
            if type(child) is not kind or _probe.is_observed(child):
                break
        else:
            nested = args and getattr(args[0], "is_nested", False)
            result = NotImplemented if nested else self.function(module, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return getattr(type(module), self.method)(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self.module), self.method).__get__(self.module))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Patched":
        duplicate = object.__new__(_Patched)
        vars(duplicate).update(vars(self), module=copy.deepcopy(self.module, memo))
        return duplicate

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the class's own method, so a saved model needs nothing of normcupy's."""
        return getattr, (self.module, self.method)


def _fingerprint(module: Any) -> Any:
    """Equal for modules that a probe cannot tell apart, so that a deep model is probed once."""
    if module is None:
        return None
    plain = (bool, int, float, str, tuple, types.NoneType)
    attributes = _probe.own_attributes(module).items()
    return (
        type(module),
        *(
            (key, repr(value) if isinstance(value, plain) else id(value))
            for key, value in attributes
            if key != "layer_idx"
        ),
        *((name, p if p is None else tuple(p.shape)) for name, p in module._parameters.items()),
        *module._buffers,
        *((name, _fingerprint(child)) for name, child in module._modules.items()),
    )


def _examine(module: nn.Module, recognise: Callable[[Any], Swap]) -> Swap | str:
    try:
        with _probe.isolated():
            return recognise(module)
    except Unrecognised as reason:
        return str(reason)
    except Exception as error:  # a stranger's module may break any assumption of a probe
        return f"probing it raised {type(error).__name__}: {error}"


def _require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; pass a torch.nn.Module, such as a pipeline's unet"
        )


def patch(model: nn.Module) -> PatchReport:
    """Makes a model's norms and gated activations run on normcupy's kernels, in place.

    A module is replaced only if it gives our results on probe inputs. Parameters, state-dict keys
    and hooks stay as they are. Patching twice does no harm.
    """
    _require_module(model)
    report = PatchReport()
    verdicts: dict[Any, Swap | str] = {}
    for name, module in model.named_modules():
        kind = next((kind for kind in _KINDS if kind[0](module)), None)
        if kind is None:
            continue
        _, method, recognise = kind
        report._classes[name] = type(module).__name__
        if isinstance(module, _modules.RMSNorm | _modules.LayerNorm | _modules.GroupNorm):
            verdict: Swap | str = "it is normcupy's already"
        elif _probe.is_wrapped(module, method):
            verdict = f"something else has replaced its {method}"
        else:
            key = _fingerprint(module)
            verdict = verdicts[key] = verdicts.get(key) or _examine(module, recognise)
        if isinstance(verdict, str):
            report.left[name] = verdict
        else:
            vars(module)[method] = _Patched(module, method, verdict)
            report.replaced[name] = verdict.description
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`."""
    _require_module(model)
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, _Patched):
                if name == value.method:
                    del vars(module)[name]
                else:  # a later wrapper, such as accelerate's, has put it aside to call
                    vars(module)[name] = types.MethodType(
                        getattr(type(module), value.method), module
                    )
