"""Which modules to capture, from the shape of the module tree alone.

A larger block lets more fuse, but Dynamo traces every repeat within it, while like blocks that are
captured apart share one trace. So a module is taken whole only if little in it repeats.
"""

import inspect
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import nn

_MOST_MODULES = 200  # in a block that holds other blocks
_MOST_REPEATS = 2.5  # its modules, over those left if like blocks within it counted once
_STACKS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_FEWEST_ALIKE = 3  # of a module's children, for it to be a stack whatever its class
_INDEX = re.compile(r"_?(layer|block)_?(idx|id|index)")
_WIDTHS = ("normalized_shape", "num_groups", "num_channels")


class Kind(NamedTuple):
    method: str  # the one to capture
    has_stages: bool  # whether something may fuse in it while it cannot be captured whole


EXPERTS, _STAGED = Kind("_apply_gate", True), Kind("forward", True)
_WHOLE = Kind("forward", False)


def why_gate_is_unused(experts: Any) -> str | None:
    """transformers picks an experts' forward by name, and only some of them call the gate."""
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
    """As a VAE's encoder and decoder do, with an activation and a convolution after it."""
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
    """One of the model classes of transformers or diffusers."""
    return hasattr(type(module), "save_pretrained")


def _is_projection(module: nn.Module) -> bool:
    return isinstance(getattr(module, "out_features", None), int)


def _is_gated_mlp(module: nn.Module) -> bool:
    """Only projections, dropout and an activation, with widths that a gate would explain."""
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
    """A GLU with convolutions or with no projection, or experts that keep theirs as parameters."""
    kind = type(module)
    named = re.search("GLU|Glu(?![a-z])", kind.__name__)
    ours_or_torchs = kind.__module__.partition(".")[0] in ("normcupy", "torch")
    return bool(named and not ours_or_torchs) or "gate_up_proj" in _parameters(module)


def kind_of(module: nn.Module) -> Kind | None:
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
    signature: Hashable  # equal for modules of the same classes and parameter shapes
    size: int
    blocks: dict[Hashable, int]  # the kinds of block within it, and what tracing each adds
    rest: int  # its modules that are in no such block
    norms: int
    convolutions: int
    projections: int


class Chooser:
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
        """Of a module that is called from code which is not captured."""
        tree, stacked = self._tree(module), self.is_stacked(module, parent)
        if (
            tree.size == 1
            or type(module).forward is nn.Module.forward
            or _is_projection(module)  # with an adapter or a parametrisation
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
        """Whether it is likely to repay a capture outside any block. A plain MLP is not."""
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
    """The names of the int attributes that count like modules, and each one's index in a cache.

    An int with two values is compiled in, since it is often a size or chooses a way through the
    code. Nothing is wrong if a module asks for another entry of a cache: that only takes graphs.
    """
    found = [*map(_ints, alike)]
    counts = Counter(key for key, _ in {item for each in found for item in each.items()})
    names = {name for (_, name), count in counts.items() if count >= _FEWEST_ALIKE}
    names |= {name for _, name in counts if _INDEX.fullmatch(name)}

    def index(ints: dict[tuple[str, str], int]) -> int | None:
        own = [(name, n) for (_, name), n in ints.items() if name in names and n >= 0]
        return min(own, key=lambda item: not _INDEX.fullmatch(item[0]), default=(None, None))[1]

    return frozenset(names), [*map(index, found)]
