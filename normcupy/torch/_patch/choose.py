"""Chooses the modules to capture, from their names, their children and their shapes. Nothing here
decides what a module computes.

Single modules are chosen if they seem to hold a norm or a gate, and blocks if they are repeated. A
larger block lets more fuse. But Dynamo traces every repeat within a block, while like blocks that
are captured apart share one trace. So a module is taken whole only if little in it repeats.
"""

import inspect
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import nn

_MOST_MODULES = 200  # A block that holds other blocks may have this many modules.
# It may also have this many times the modules that it would have if its like blocks counted once.
_MOST_REPEATS = 2.5
_STACKS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_FEWEST_ALIKE = 3  # A module with this many like children is a stack of blocks, whatever its class.
_INDEX = re.compile(r"_?(layer|block)_?(idx|id|index)")
_WIDTHS = ("normalized_shape", "num_groups", "num_channels")


class Candidate(NamedTuple):
    method: str  # This is the method to capture.
    has_stages: bool  # Whether to try stages when the module cannot be captured whole.


EXPERTS, _STAGED = Candidate("_apply_gate", True), Candidate("forward", True)
_WHOLE = Candidate("forward", False)


def why_gate_is_unused(experts: Any) -> str | None:
    """Says why these experts will not call their gate, if that is so. transformers has several
    implementations of their forward, and only some call it."""
    chosen = getattr(getattr(experts, "config", None), "_experts_implementation", None) or "eager"
    if chosen == "eager":
        calls = "_apply_gate" in inspect.unwrap(type(experts).forward).__code__.co_names
    else:
        calls = chosen in ("auto", "batched_mm", "grouped_mm", "deepgemm")
    if calls:
        return None
    return (
        f"its {chosen} implementation does not call _apply_gate. "
        'To fuse its gate, load the model with experts_implementation="grouped_mm".'
    )


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return dict(module.named_children())


def _parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False))


def _is_norm(module: nn.Module) -> bool:
    named = any("norm" in kind.__name__.lower() for kind in type(module).__mro__)
    return (named or any("eps" in key for key in vars(module))) and not _children(module)


def _is_resnet_block(children: dict[str, Any]) -> bool:
    norms = (isinstance(children.get(name), nn.GroupNorm) for name in ("norm1", "norm2"))
    return "nonlinearity" in children and all(norms)


def _ends_with_group_norm(module: nn.Module) -> bool:
    """Whether its last children are a GroupNorm, an activation and a convolution, as in a VAE's
    encoder and decoder."""
    last = [*module.children()][-3:]
    return (
        len(last) == 3
        and isinstance(last[0], nn.GroupNorm)
        and isinstance(last[1], nn.SiLU | nn.ReLU | nn.GELU)
        and isinstance(last[2], nn.Conv2d)
        and not isinstance(module, nn.Sequential | nn.ModuleList)
        and not _is_whole_model(module)
    )


def _is_whole_model(module: nn.Module) -> bool:
    """Whether it is one of the model classes of transformers or diffusers."""
    return hasattr(type(module), "save_pretrained")


def _is_projection(module: nn.Module) -> bool:
    return isinstance(getattr(module, "out_features", None), int)


def _is_gated_mlp(module: nn.Module) -> bool:
    """Whether it holds only projections, dropout and an activation, with widths that a gate would
    explain."""
    projections: list[Any] = [child for child in module.children() if _is_projection(child)]
    rest = [c for c in module.children() if not (_is_projection(c) or isinstance(c, nn.Dropout))]
    name = type(module).__name__.lower()
    if _parameters(module) or len(rest) > 1 or _is_projection(module) or "attention" in name:
        return False
    arguments = list(inspect.signature(type(module).forward).parameters.values())[2:]
    if any(a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD for a in arguments):
        return False
    if any(next(child.parameters(), None) is not None for child in rest):
        return False
    if len(projections) == 1:
        return "glu" in name
    return len(projections) in (2, 3) and any(
        sum(other.out_features for other in projections if other is not last)
        == 2 * getattr(last, "in_features", 0)
        for last in projections
    )


def _has_gate(module: nn.Module) -> bool:
    """Whether it is named as a GLU, or is a set of experts that keeps its gate projection as a
    parameter."""
    kind = type(module)
    named = re.search("GLU|Glu(?![a-z])", kind.__name__)
    ours_or_torchs = kind.__module__.partition(".")[0] in ("normcupy", "torch")
    return bool(named and not ours_or_torchs) or "gate_up_proj" in _parameters(module)


def candidate_of(module: nn.Module) -> Candidate | None:
    """Says how to capture a single module, or gives None if it seems to hold no norm or gate."""
    if hasattr(type(module), "_apply_gate"):
        return EXPERTS
    if _is_resnet_block(_children(module)) or _ends_with_group_norm(module):
        return _WHOLE
    if _is_norm(module):
        # A norm needs stages if it branches on a tensor's values, which torch's own never do.
        return _WHOLE if type(module).forward.__module__.startswith("torch.") else _STAGED
    is_adaptive = {"linear", "silu", "norm"} <= _children(module).keys()
    return _STAGED if is_adaptive or _is_gated_mlp(module) or _has_gate(module) else None


class _Tree(NamedTuple):
    """These are counts of a module and all modules within it."""

    signature: Hashable  # This is equal for modules with the same classes and parameter shapes.
    size: int
    # For each kind of block within it, this is how many modules tracing one adds.
    blocks: dict[Hashable, int]
    rest: int  # This counts its modules that are in no such block.
    norms: int
    convolutions: int
    projections: int


class Chooser:
    """A chooser finds the blocks of one model. It measures each module once."""

    def __init__(self) -> None:
        self._trees: dict[nn.Module, _Tree] = {}
        self._siblings: dict[nn.Module, Counter[Hashable]] = {}

    def _tree(self, module: nn.Module) -> _Tree:
        if module not in self._trees:
            self._trees[module] = self._measure(module)
        return self._trees[module]

    def is_stacked(self, module: nn.Module, parent: nn.Module | None) -> bool:
        if parent is None or isinstance(parent, _STACKS):
            return parent is not None
        if parent not in self._siblings:
            self._siblings[parent] = Counter(map(self.signature, parent.children()))
        is_repeated = self._siblings[parent][self.signature(module)] >= _FEWEST_ALIKE
        return is_repeated and self._is_block(module)

    def _measure(self, module: nn.Module) -> _Tree:
        children = [self._tree(child) for child in module.children()]
        blocks: dict[Hashable, int] = {}
        rest = 1
        for child, tree in zip(module.children(), children, strict=True):
            blocks |= tree.blocks
            if self.is_stacked(child, module) and self._is_block(child):
                blocks[tree.signature] = tree.rest
            else:
                rest += tree.rest
        shapes = tuple(
            None if nn.parameter.is_lazy(p) else p.shape for p in module.parameters(recurse=False)
        )
        widths = repr([vars(module).get(name) for name in _WIDTHS])
        convolves = any(shape is not None and len(shape) > 2 for shape in shapes)
        return _Tree(
            (type(module).__name__, shapes, widths, *(tree.signature for tree in children)),
            1 + sum(tree.size for tree in children),
            blocks,
            rest,
            _is_norm(module) + sum(tree.norms for tree in children),
            (convolves and hasattr(module, "kernel_size")) + sum(t.convolutions for t in children),
            _is_projection(module) or sum(tree.projections for tree in children),
        )

    def _is_block(self, member: nn.Module) -> bool:
        tree = self._tree(member)
        return tree.norms + tree.convolutions + tree.projections > 1 and tree.size > 1

    def signature(self, module: nn.Module) -> Hashable:
        return self._tree(module).signature

    def is_worth_capturing(self, module: nn.Module, parent: nn.Module | None) -> bool:
        """Whether to capture the module whole, given that its caller is not captured."""
        tree, stacked = self._tree(module), self.is_stacked(module, parent)
        if (
            tree.size == 1
            or type(module).forward is nn.Module.forward
            # A projection has children if it has an adapter or a parametrisation.
            or _is_projection(module)
            # A library's whole models build masks another way when compiled, which is slower.
            or (_is_whole_model(module) and not stacked)
        ):
            return False
        if not tree.blocks:
            return bool(tree.norms or tree.convolutions or parent is None or self._is_block(module))
        # Between convolutional blocks, a bias, the residual add and the next norm can fuse.
        if not stacked and tree.convolutions <= tree.projections:
            return False
        distinct = tree.rest + sum(tree.blocks.values())
        return tree.size <= min(_MOST_MODULES, _MOST_REPEATS * distinct)

    def has_glue(self, module: nn.Module, parent: nn.Module | None) -> bool:
        """Whether the module is likely to repay a capture outside any block. An MLP with no norm
        and no convolution is not."""
        tree = self._tree(module)
        has_glue = bool(tree.norms or tree.convolutions)
        return has_glue or parent is None or self.is_stacked(module, parent)


def _ints(module: nn.Module) -> dict[tuple[str, str], int]:
    return {
        (path, name): value
        for path, each in module.named_modules()
        for name, value in vars(each).items()
        if type(value) is int and name.isidentifier()
    }


def varying_ints(alike: Sequence[nn.Module]) -> tuple[frozenset[str], list[int | None]]:
    """Gives the names of the int attributes that differ from layer to layer, such as `layer_idx`,
    and each module's likely index in a cache.

    An int with only two values is compiled in, since it is often a size or chooses a branch. A
    wrong guess of the index costs more graphs, but gives no wrong result.
    """
    found = [*map(_ints, alike)]
    counts = Counter(key for key, _ in {item for each in found for item in each.items()})
    names = {name for (_, name), count in counts.items() if count >= _FEWEST_ALIKE}
    names |= {name for _, name in counts if _INDEX.fullmatch(name)}

    def index(ints: dict[tuple[str, str], int]) -> int | None:
        own = [(name, n) for (_, name), n in ints.items() if name in names and n >= 0]
        return min(own, key=lambda item: not _INDEX.fullmatch(item[0]), default=(None, None))[1]

    return frozenset(names), [*map(index, found)]
