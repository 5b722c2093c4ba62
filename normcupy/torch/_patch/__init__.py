"""`patch` and `unpatch`.

`choose` finds the modules to capture. `subclass` routes each one's calls to a stand-in, which is a
`block.Block`. Modules with the same classes and shapes form a `family`, which runs the first of its
graphs whose guards hold. If none does, `capture` makes another: `frame` has Dynamo trace the code,
`gaps` adds the guards that Dynamo lacks, and `_rewrite` fuses the graph.

The other files handle what real models do. `kv_cache` lets layers share a graph though each has its
own entry in a cache, and `adapters` does so for LoRA adapters. `hooks` finds hooks that a graph
would skip, and `stages` fuses the code between projections that have them. `checkpoints`
makes a checkpoint's second pass repeat its first. `loss` captures a model's loss function, and
`head` speeds up the layer before it. `generate`, `decoding` and `static_cache` make one CUDA
graph of a whole decoding step, and `padding` spares a training step its wait for the GPU. `report`
tells the user what happened.
"""

import difflib
import fnmatch
import importlib
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from torch import nn
from torch.jit import ScriptModule

from normcupy._frameworks.torch import private
from normcupy.torch import _modules
from normcupy.torch._patch import subclass
from normcupy.torch._patch.choose import (
    EXPERTS,
    Candidate,
    Chooser,
    candidate_of,
    varying_ints,
    why_gate_is_unused,
)
from normcupy.torch._patch.report import WAITING, Notices, PatchReport, Reporter

if TYPE_CHECKING:
    from normcupy.torch._replay.pools import Store

Patterns = str | Iterable[str] | None

_LOWEST_TRANSFORMERS = (5, 0)
_OURS = (_modules.RMSNorm, _modules.LayerNorm, _modules.GroupNorm)


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; pass a torch.nn.Module, such as a pipeline's unet"
        )


def _matching(model: nn.Module, patterns: Patterns, argument: str) -> set[nn.Module]:
    """Gives the modules that a pattern matches, by any of their names, and all modules within
    them."""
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
        if not matches:
            holding = [name for name in named if fnmatch.fnmatchcase(name, f"*{pattern}*")]
            nearest = sorted(holding, key=len)[:3] or difflib.get_close_matches(
                pattern, named, 3, 0
            )
            raise ValueError(
                f"{argument}={pattern!r} matches no module. A pattern must match a whole name in "
                f"model.named_modules(), such as {', '.join(map(repr, nearest))}"
            )
        found.update(*(module.modules() for module in matches))
    return found


def _warn_of_old_transformers(model: nn.Module) -> None:
    version = getattr(sys.modules.get("transformers"), "__version__", None)
    is_old = version and tuple(map(int, re.findall(r"\d+", version)[:2])) < _LOWEST_TRANSFORMERS
    if is_old and any(type(m).__module__.startswith("transformers") for m in model.modules()):
        warnings.warn(
            f"normcupy.torch.patch needs transformers {'.'.join(map(str, _LOWEST_TRANSFORMERS))} "
            f"or later, and this is {version}. Results stay right, but each layer may be compiled "
            "by itself, or not be captured. Upgrade transformers.",
            stacklevel=3,
        )


def _missing_from_torch() -> str | None:
    if not private.PRESENT:
        return "names that capturing needs"
    try:
        importlib.import_module("normcupy.torch._patch.block")
    except (ImportError, AttributeError) as error:
        return f"a name that capturing needs ({error})"
    return None


class _Choice(NamedTuple):
    name: str
    module: nn.Module
    kind: Candidate | None
    # A part lies within another choice, and is captured only while that one runs its own code.
    is_part: bool


class _Plan:
    """A plan holds the modules to capture, by family, and the reasons why others are left."""

    def __init__(
        self, model: nn.Module, included: set[nn.Module], excluded: set[nn.Module], blocks: bool
    ) -> None:
        self._chooser, self._blocks = Chooser(), blocks
        self._included, self._excluded = included, excluded
        self._seen: set[nn.Module] = set()
        self.families: dict[Hashable, list[_Choice]] = defaultdict(list)
        self.choices: list[_Choice] = []
        self.left: dict[str, str] = {}
        self.block_names: list[str] = []
        self._visit("", model, None, is_part=False)

    def _is_block(self, module: nn.Module, parent: nn.Module | None, is_part: bool) -> bool:
        chooser = self._chooser
        is_worth = self._blocks and chooser.is_worth_capturing(module, parent)
        return is_worth and (is_part or chooser.has_glue(module, parent))

    def _obstacle(self, module: nn.Module, method: str) -> str | None:
        if not self._excluded.isdisjoint(module.modules()):
            return "it holds a module that is excluded, so its other parts are captured separately."
        if isinstance(module, _OURS):
            return "it is normcupy's already."
        if not subclass.would_be_called(module, method):
            return (
                f"something else has replaced its {method}. "
                "To capture it, call patch before whatever did that."
            )
        return None

    def _visit(self, name: str, module: nn.Module, parent: nn.Module | None, is_part: bool) -> None:
        if module in self._seen or module in self._excluded or isinstance(module, ScriptModule):
            return
        self._seen.add(module)
        kind = candidate_of(module)
        method = kind.method if kind else "forward"
        is_block = method == "forward" and self._is_block(module, parent, is_part)
        if module in self._included and (kind or is_block):
            if is_block and not is_part and self._excluded.isdisjoint(module.modules()):
                self.block_names.append(name)
            if reason := self._obstacle(module, method):
                if not (is_part and self._blocks):
                    self.left[name] = reason
            else:
                key: Hashable = self._chooser.signature(module)
                if parent is not None and next(module.parameters(), None) is None:
                    # A module with no weights shows its width only by where it is. Modules of two
                    # widths must not share a family, or Dynamo would make the width symbolic.
                    key = key, self._chooser.signature(parent), name.rpartition(".")[2]
                self.choices.append(choice := _Choice(name, module, kind, is_part))
                self.families[key].append(choice)
                is_part = is_part or method == "forward"
        for own, child in module.named_children():
            self._visit(f"{name}.{own}" if name else own, child, module, is_part)


def _subclass(
    name: str, module: nn.Module, report: PatchReport, *stand_ins: subclass.StandIn
) -> None:
    try:
        subclass.install(module, *stand_ins)
    except Exception as error:  # The class may have an __init_subclass__ or a metaclass.
        report.left[name] = f"subclassing it raised {type(error).__name__}: {error}"


def _install(
    alike: list[_Choice], report: PatchReport, notices: Notices, blocks: bool, store: "Store | None"
) -> None:
    # These import the rewriter and private names of torch's, which only capturing needs.
    from normcupy.torch._patch.block import Block
    from normcupy.torch._patch.capture import Options
    from normcupy.torch._patch.family import Family
    from normcupy.torch._patch.stages import Stages

    symbolic, indices = varying_ints([each.module for each in alike])
    title = type(alike[0].module).__name__
    # The time of guards counts most in a replay, and in a layer that is called for each token.
    drops_guards = store is not None or indices[0] is not None
    family, stages = (
        Family(title, Options(symbolic, drops_guards, store=store)),
        Stages(title),
    )
    for (name, module, kind, _), index in zip(alike, indices, strict=True):
        method = kind.method if kind else "forward"
        block = Block(
            subclass.unpatched(type(module), method),
            method,
            family,
            stages if kind and kind.has_stages else None,
            Reporter(report, notices, name, title, lists_parts=not blocks),
            index,
        )
        _subclass(name, module, report, block)


def _install_on_model(
    prefix: str, module: nn.Module, report: PatchReport, notices: Notices, store: "Store | None"
) -> None:
    """Stands in for an odd head, or for a transformers model's loss, and with a store for its
    `generate` and its body too."""
    from normcupy.torch._patch import head, loss

    def reporter(method: str) -> Reporter:
        report._classes[name := f"{prefix}.{method}".lstrip(".")] = "function"
        return Reporter(report, notices, name, "function", False)

    stand_ins: list[subclass.StandIn] = [head.Head()] if head.is_odd_head(module) else []
    forward: subclass.StandIn | None = None
    if (
        store
        and hasattr(type(module), "_can_compile_fullgraph")
        and hasattr(type(module), "generate")
    ):
        from normcupy.torch._patch.generate import Forward, Generate

        generates, runs = (
            subclass.unpatched(type(module), each) for each in ("generate", "forward")
        )
        stand_ins += [Generate(generates, runs, store, reporter("generate")), forward := Forward()]
    if loss.has_loss(module):
        stand_ins.append(loss.stand_in_for(module, reporter(loss.PROPERTY), forward))
    is_librarys = type(module).__module__.startswith("transformers.models.")
    if store and is_librarys and all(each.method != "forward" for each in stand_ins):
        from normcupy.torch._patch import padding

        if padding.suits(module):
            stand_ins.append(padding.Padding(subclass.unpatched(type(module), "forward")))
    if stand_ins:
        _subclass(f"{prefix}.{stand_ins[0].method}".lstrip("."), module, report, *stand_ins)


def _new_store() -> "Store | None":
    from normcupy.torch._replay import cuda, pools

    return pools.Store() if cuda.is_available() else None


def patch(
    model: nn.Module,
    *,
    blocks: bool = True,
    cuda_graphs: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
) -> PatchReport:
    """Makes a model run on normcupy's kernels, in place, and returns a report of what changed.

    Each repeated block is captured at its first call, and all that lies between its matmuls,
    convolutions and attention is fused. So is a transformers model's loss. With `blocks=False` only
    the norms and gated MLPs are captured, each by itself.

    With `cuda_graphs=True`, a block's call that has repeated is replayed as a CUDA graph, in
    inference and in training, and so is each step of `generate`. Without a GPU that does nothing.

    `include` and `exclude` take shell-style patterns of module names, each of which stands for all
    that is within those modules too. A pattern that matches nothing is a ValueError. Parameters,
    state-dict keys and hooks stay as they are. Patching twice does no harm.

    Example:
        >>> import torch, normcupy.torch
        >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.RMSNorm(8))
        >>> list(normcupy.torch.patch(model, exclude="1").replaced)
        ['0']
    """
    _require_module(model)
    for argument, value in (("blocks", blocks), ("cuda_graphs", cuda_graphs)):
        if not isinstance(value, bool):
            raise TypeError(f"{argument} is a {type(value).__name__}; pass True or False")
    included = set(model.modules()) if include is None else _matching(model, include, "include")
    excluded = set() if exclude is None else _matching(model, exclude, "exclude")
    if missing := _missing_from_torch():
        return PatchReport(left={"": f"this torch lacks {missing}. Upgrade normcupy."})
    _warn_of_old_transformers(model)
    for module in included - excluded:
        subclass.remove(module)
    plan, notices = _Plan(model, included, excluded, blocks), Notices()
    report = PatchReport(left=plan.left)
    report._blocks = plan.block_names
    store = _new_store() if cuda_graphs else None
    for alike in plan.families.values():
        _install(alike, report, notices, blocks, store)
    subclass.tell_diffusers(model)
    for name, module, kind, is_part in plan.choices:
        if name in report.left or (is_part and blocks):
            continue
        if kind is EXPERTS and (why := why_gate_is_unused(module)):
            # It is patched all the same, since the implementation may be changed later.
            report.left[name] = why
        else:
            report.replaced[name] = WAITING
    named = {*report.left, *(choice.name for choice in plan.choices)}
    report._classes = {n: type(m).__name__ for n, m in model.named_modules() if n in named}
    if blocks:
        chosen = included - excluded
        for name, module in model.named_modules():
            if module in chosen and not subclass.stand_ins_of(module):
                _install_on_model(name, module, report, notices, store)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, and frees the graphs that no copy of the model shares.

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
