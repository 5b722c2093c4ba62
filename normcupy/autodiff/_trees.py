"""Nested dicts, lists, tuples and layers of arrays."""

import contextlib
import copy
import gc
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from normcupy.autodiff._arrays import is_plain_array
from normcupy.autodiff._tape import Node


class Layer:
    """A layer as a tree. Its leaves are its weight and bias, and its other attributes are part of
    its structure."""

    weight: Any
    bias: Any


def _parameters(layer: Layer) -> dict[str, Any]:
    parameters = {"weight": layer.weight, "bias": layer.bias}
    for name, value in vars(layer).items():
        # The layer that holds the gradients would keep such an attribute's values, which could be
        # mistaken for gradients.
        if name not in parameters and any(map(_is_float_array, leaves(value))):
            raise TypeError(
                f"{type(layer).__name__}.{name} would get no gradient, since a layer has only a "
                "weight and a bias; put it in a dict beside the layer"
            )
    return parameters


def _is_float_array(value: Any) -> bool:
    return is_plain_array(value) and value.dtype.kind not in "biu"


def _with_items(tree: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """Copies an instance of a subclass of dict, and gives the copy these values.

    The subclass's own constructor may take anything, and its `__setitem__` may refuse.
    """
    base: Any = OrderedDict if isinstance(tree, OrderedDict) else dict
    new, attributes = tree, getattr(tree, "__dict__", {})
    with contextlib.suppress(Exception):
        new = copy.copy(tree)
    if new is tree:  # it is immutable, or cannot be copied
        new = base.__new__(type(tree))
        getattr(new, "__dict__", {}).update(attributes)
    for key, value in items.items():
        base.__setitem__(new, key, value)

    # An attribute that stands for an item must follow it, or it would get no gradient.
    if attributes is tree:
        object.__setattr__(new, "__dict__", new)
        return new
    keys = {id(value): key for key, value in tree.items() if not isinstance(value, int | float)}
    for name, value in attributes.items():
        if name in items and tree[name] is value:
            vars(new)[name] = items[name]
        elif id(value) in keys:
            vars(new)[name] = items[keys[id(value)]]
    return new


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to the leaves. None stays None."""
    if isinstance(tree, Layer):
        mapped = tree_map(function, _parameters(tree))
        if mapped["weight"] is tree.weight and mapped["bias"] is tree.bias:
            return tree
        layer = object.__new__(type(tree))
        vars(layer).update(vars(tree), **mapped)
        return layer
    if isinstance(tree, dict):
        items = {key: tree_map(function, value) for key, value in tree.items()}
        return items if type(tree) is dict else _with_items(tree, items)
    if isinstance(tree, list | tuple):
        children = [tree_map(function, child) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return None if tree is None else function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return found


def held_by(leaf: Any) -> Iterator[Any]:
    """Yields all that an object that is not a tree, such as a dataclass, holds."""
    pending, seen = [leaf], {id(leaf): leaf}
    while pending:
        holder = pending.pop()
        if isinstance(holder, FunctionType):  # its globals are the whole program's
            inner = [*(holder.__closure__ or ()), *(holder.__defaults__ or ())]
        elif is_plain_array(holder) or isinstance(holder, type | ModuleType | FrameType):
            continue
        else:
            inner = gc.get_referents(holder)
        new = {id(each): each for each in inner if id(each) not in seen}
        seen |= new
        pending += new.values()
        yield from new.values()


def with_leaves(tree: Any, new: Iterable[Any]) -> Any:
    remaining = iter(new)
    return tree_map(lambda _: next(remaining), tree)


def matched(tree: Any, cotangents: Any, name: str) -> Iterator[Any]:
    """Yields the cotangent of each leaf of a tree of nodes. A None covers all the leaves below
    it."""
    if cotangents is None or tree is None:
        yield from [None] * len(leaves(tree))
    elif isinstance(tree, Layer):
        if not isinstance(cotangents, Layer):
            raise TypeError(f"{name} must be a {type(tree).__name__}, as the value is")
        yield from matched(_parameters(tree), _parameters(cotangents), name)
    elif isinstance(tree, dict):
        if not isinstance(cotangents, dict) or cotangents.keys() != tree.keys():
            raise TypeError(f"{name} must be a dict with the keys {list(tree)}")
        for key, child in tree.items():
            yield from matched(child, cotangents[key], name)
    elif isinstance(tree, list | tuple):
        if not isinstance(cotangents, list | tuple) or len(cotangents) != len(tree):
            raise TypeError(f"{name} must be a tuple of {len(tree)}, with None for an absent one")
        for child, cotangent in zip(tree, cotangents, strict=True):
            yield from matched(child, cotangent, name)
    else:
        yield None if tree.step is None else _checked_cotangent(tree, cotangents, name)


def _checked_cotangent(node: Node, cotangent: Any, name: str) -> Any:
    xp = node.xp
    if isinstance(cotangent, int | float | np.generic):
        cotangent = xp.full((), cotangent, node.dtype)
    if not isinstance(cotangent, xp.ndarray) or cotangent.dtype.kind in "biuc":
        got = getattr(cotangent, "dtype", "") if is_plain_array(cotangent) else ""
        raise TypeError(f"{name} must be a float {xp.__name__} array, got {type(cotangent)} {got}")
    if cotangent.shape != node.shape:
        raise ValueError(f"{name} has shape {cotangent.shape}; it must be {node.shape}")
    return cotangent
