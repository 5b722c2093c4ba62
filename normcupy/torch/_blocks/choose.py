"""Which modules to capture, from the shape of the module tree alone.

A larger block lets more fuse, but Dynamo traces every repeat within it, while like blocks that are
captured apart share one trace. So a module is taken whole only if little in it repeats.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

from torch import nn

from normcupy.torch._patch.candidates import is_norm, is_projection, is_whole_model

_MOST_MODULES = 200  # in a block that holds other blocks
_MOST_REPEATS = 2.5  # its modules, over those left if like blocks within it counted once
_STACKS = (nn.ModuleList, nn.Sequential)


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
        self._tree = functools.cache(self._measure)

    def _measure(self, module: nn.Module) -> _Tree:
        children = [self._tree(child) for child in module.children()]
        blocks: dict[Hashable, int] = {}
        rest = 1
        for child, tree in zip(module.children(), children, strict=True):
            blocks |= tree.blocks
            if isinstance(module, _STACKS) and self._is_block(child):
                blocks[tree.signature] = tree.rest
            else:
                rest += tree.rest
        shapes = tuple(
            None if nn.parameter.is_lazy(p) else p.shape for p in module.parameters(recurse=False)
        )
        convolves = any(shape is not None and len(shape) > 2 for shape in shapes)
        return _Tree(
            (type(module).__name__, shapes, *(tree.signature for tree in children)),
            1 + sum(tree.size for tree in children),
            blocks,
            rest,
            is_norm(module) + sum(tree.norms for tree in children),
            (convolves and hasattr(module, "kernel_size")) + sum(t.convolutions for t in children),
            is_projection(module) or sum(tree.projections for tree in children),
        )

    def _is_block(self, member: nn.Module) -> bool:
        tree = self._tree(member)
        return tree.norms + tree.convolutions + tree.projections > 1 and tree.size > 1

    def signature(self, module: nn.Module) -> Hashable:
        return self._tree(module).signature

    def is_worth_capturing(self, module: nn.Module, parent: nn.Module | None) -> bool:
        """Of a module that is called from code which is not captured."""
        tree, stacked = self._tree(module), isinstance(parent, _STACKS)
        if (
            tree.size == 1
            or type(module).forward is nn.Module.forward
            or is_projection(module)  # with an adapter or a parametrisation
            # A library's whole models build masks another way when compiled, which is slower.
            or (is_whole_model(module) and not stacked)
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
        return (
            bool(tree.norms or tree.convolutions) or parent is None or isinstance(parent, _STACKS)
        )
