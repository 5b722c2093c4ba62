"""patch and unpatch: which modules get a stand-in, and of which kind."""

import fnmatch
from collections.abc import Hashable, Iterable
from typing import Any

from torch import nn

from normcupy._frameworks.torch import private
from normcupy.torch import _modules
from normcupy.torch._patch import candidates, subclass
from normcupy.torch._patch.children import unpatched
from normcupy.torch._patch.programs import Programs, Shared
from normcupy.torch._patch.report import PatchReport

Patterns = str | Iterable[str] | None


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; pass a torch.nn.Module, such as a pipeline's unet"
        )


def _matching(model: nn.Module, patterns: Patterns, argument: str) -> set[nn.Module]:
    """The modules that a pattern names, by any of their names, and all within those."""
    listed = (
        [*patterns] if isinstance(patterns, Iterable) and not isinstance(patterns, str) else None
    )
    named = dict(model.named_modules(remove_duplicate=False))
    found: set[nn.Module] = set()
    for pattern in [patterns] if listed is None else listed:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{argument} holds a {type(pattern).__name__}; pass patterns of module names, "
                "such as 'model.layers.*'"
            )
        matches = [module for name, module in named.items() if fnmatch.fnmatchcase(name, pattern)]
        found.update(*(module.modules() for module in matches))
    return found


def _programs(
    module: nn.Module, shared: Shared, report: PatchReport, name: str
) -> tuple[Programs, str] | None:
    """What fuses within one module, and its description."""
    if not (kind := candidates.kind(module)):
        return None
    if isinstance(module, _modules.RMSNorm | _modules.LayerNorm | _modules.GroupNorm):
        report.left[name] = "it is normcupy's already"
        return None
    programs = Programs(unpatched(type(module), kind.method), kind, shared, report, name)
    description, fuses = programs.prepare(module)
    if not fuses:
        report.left[name] = description
        return None
    if reason := kind.why_unused(module):  # but it may be switched on later
        report.left[name] = reason
    return programs, description


def _install(
    module: nn.Module, stand_in: Any, text: str, compiled: bool, report: PatchReport, name: str
) -> None:
    if not subclass.would_be_called(module, stand_in.method):
        report.left[name] = f"something else has replaced its {stand_in.method}"
        return
    try:
        subclass.install(module, stand_in, compiled)
    except Exception as error:  # from a stranger's __init_subclass__ or metaclass
        report.left[name] = f"subclassing it raised {type(error).__name__}: {error}"
        return
    if name not in report.left:
        report.replaced[name] = text


class _Blocks:
    """The modules to capture. Those within another are captured only if that one is not."""

    def __init__(self, model: nn.Module, allowed: set[nn.Module]) -> None:
        from normcupy.torch._blocks import block, choose

        self._chooser, self._allowed = choose.Chooser(), allowed
        self._families: dict[Hashable, block.Family] = {}
        self._notice = block.Notice()
        self.chosen: dict[nn.Module, Hashable] = {}  # and their signatures
        self.inner: set[nn.Module] = set()
        self._visit(model, None, inside=False)

    def _visit(self, module: nn.Module, parent: nn.Module | None, inside: bool) -> None:
        if inside:
            self.inner.add(module)
        if (
            self._chooser.is_worth_capturing(module, parent)
            and (self._chooser.has_glue(module, parent) or (inside and not candidates.kind(module)))
            and self._allowed.issuperset(module.modules())
        ):
            self.chosen[module], inside = self._chooser.signature(module), True
        for child in module.children():
            self._visit(child, module, inside)

    def stand_in(
        self, module: nn.Module, programs: Programs | None, report: PatchReport, name: str
    ) -> Any:
        from normcupy.torch._blocks.block import Block, Family

        new = Family(type(module).__name__, self._notice)
        family = self._families.setdefault(self.chosen[module], new)
        return Block(module, family, programs, report, name)


def patch(
    model: nn.Module, *, blocks: bool = False, include: Patterns = None, exclude: Patterns = None
) -> PatchReport:
    """Makes a model run on normcupy's kernels, in place, and returns a report of what changed.

    By default each norm and gated activation is replaced by itself, where its own code computes
    one of our formulas. With `blocks=True`, each repeated block is also captured at its first
    call, and all that lies between its matmuls, convolutions and attention is fused.

    `include` and `exclude` take shell-style patterns of module names, each of which stands for all
    that is within those modules too. Parameters, state-dict keys and hooks stay as they are.
    Patching twice does no harm.

    Example:
        >>> import torch, normcupy.torch
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.RMSNorm(8))
        >>> list(normcupy.torch.patch(model, exclude="1").replaced)
        ['0']
    """
    _require_module(model)
    if not isinstance(blocks, bool):
        raise TypeError(f"blocks is a {type(blocks).__name__}; pass True or False")
    included = set(model.modules()) if include is None else _matching(model, include, "include")
    excluded = set() if exclude is None else _matching(model, exclude, "exclude")
    report, shared = PatchReport(), Shared()
    if blocks and not private.PRESENT:
        report.left[""] = "no block is captured, since this torch lacks names that capturing needs"
    plan = _Blocks(model, included - excluded) if blocks and private.PRESENT else None

    # Children first: a parent's guards see their types.
    for name, module in reversed([*model.named_modules()]):
        if module not in included or module in excluded:
            continue
        subclass.remove(module)
        if excluded and not excluded.isdisjoint(module.modules()):
            if candidates.kind(module):
                report.left[name] = "it holds a module that is excluded"
            continue
        # What a block holds is reported with that block.
        told = PatchReport() if plan and module in plan.inner else report
        if plan and module in plan.chosen:
            programs, _ = _programs(module, shared, PatchReport(), name) or (None, "")
            if programs is None or programs.method == "forward":
                block = plan.stand_in(module, programs, report, name)
                _install(module, block, "captured at its first call", False, told, name)
                report._classes[name] = type(module).__name__
                continue
        if found := _programs(module, shared, told, name):
            # Inductor fuses row norms and gates as well as we do, and with less host time.
            compiled = found[1].startswith("group_norm") and not blocks
            _install(module, *found, compiled, told, name)
    report.replaced = dict(reversed(report.replaced.items()))
    report.left = dict(reversed(report.left.items()))
    for name in (*report.replaced, *report.left):
        report._classes[name] = type(model.get_submodule(name)).__name__
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, of either kind.

    Example:
        >>> import torch, normcupy.torch
        >>> norm = torch.nn.LayerNorm(8)
        >>> report = normcupy.torch.patch(norm)
        >>> normcupy.torch.unpatch(norm)
        >>> type(norm) is torch.nn.LayerNorm
        True
    """
    _require_module(model)
    for module in model.modules():
        subclass.remove(module)
