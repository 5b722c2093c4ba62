"""Nested dicts, lists, tuples, layers and dataclasses of arrays.

A dataclass is a tree if it holds a traced value, or if a function is given `settings`, which maps
its leaves that are no float arrays. Otherwise it is a leaf, since its identity may matter.
"""

import contextlib
import copy
import dataclasses
import gc
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from normcupy.autodiff._arrays import copied, is_plain_array
from normcupy.autodiff._tape import Node
from normcupy.autodiff._traced import Traced

LeafMap = Callable[[Any], Any]


def kept(leaf: Any) -> Any:
    return leaf


def dropped(leaf: Any) -> None:
    return None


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


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | Node)


def _fields(tree: Any) -> dict[str, Any]:
    names = (each.name for each in dataclasses.fields(tree))
    fields = {name: getattr(tree, name) for name in names if hasattr(tree, name)}
    for name, value in getattr(tree, "__dict__", {}).items():
        if name not in fields and any(map(_is_float_array, leaves(value))):
            raise TypeError(
                f"{type(tree).__name__}.{name} would get no gradient, since it is not one of the "
                "dataclass's fields; make it one, or a property"
            )
    return fields


def _is_traced(tree: Any, within: tuple[int, ...] = ()) -> bool:
    """Whether it holds a traced value, or the node of one. An object may hold itself."""
    children: Iterable[Any] = ()
    if isinstance(tree, dict | list | tuple):
        children = tree.values() if isinstance(tree, dict) else tree
    elif isinstance(tree, Layer):
        children = tree.weight, tree.bias
    elif _is_dataclass(tree):
        children = (getattr(tree, each.name, None) for each in dataclasses.fields(tree))
    inner = (_is_traced(each, (*within, id(tree))) for each in children)
    return isinstance(tree, Traced | Node) or (id(tree) not in within and any(inner))


def _is_setting(leaf: Any) -> bool:
    """Whether a dataclass's leaf has no gradient, as a size, a rate or a mask has none."""
    if isinstance(leaf, type) or not hasattr(leaf, "dtype"):
        return True
    return getattr(leaf.dtype, "kind", "f") in "biu" or not hasattr(leaf, "shape")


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


def tree_map(function: LeafMap, tree: Any, settings: LeafMap | None = None) -> Any:
    """Applies a function to the leaves. None stays None."""
    if isinstance(tree, Layer):
        mapped = tree_map(function, _parameters(tree))
        if mapped["weight"] is tree.weight and mapped["bias"] is tree.bias:
            return tree
        layer = object.__new__(type(tree))
        vars(layer).update(vars(tree), **mapped)
        return layer
    if isinstance(tree, dict):
        items = {key: tree_map(function, value, settings) for key, value in tree.items()}
        return items if type(tree) is dict else _with_items(tree, items)
    if isinstance(tree, list | tuple):
        children = [tree_map(function, child, settings) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    if _is_dataclass(tree) and (settings or _is_traced(tree)):
        new, rest = copy.copy(tree), settings or kept
        if new is tree:  # An immutable class may be its own copy.
            new = object.__new__(type(tree))
            getattr(new, "__dict__", {}).update(getattr(tree, "__dict__", {}))
        for name, value in _fields(tree).items():
            value = tree_map(lambda x: (rest if _is_setting(x) else function)(x), value, rest)
            object.__setattr__(new, name, value)  # It may be frozen.
        return new
    return None if tree is None else function(tree)


def copies(tree: Any) -> Any:
    return tree_map(copied, tree, copied)


def leaves(tree: Any, settings: LeafMap | None = None) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree, settings)
    return found


def named_arrays(tree: Any, *path: Any) -> Iterator[tuple[str, Any]]:
    """Yields the float arrays, each with the keys that lead to it, joined by dots."""
    children: dict[Any, Any] = {}
    if isinstance(tree, Layer):
        children = _parameters(tree)
    elif isinstance(tree, dict | list | tuple):
        keys = tree if isinstance(tree, dict) else getattr(tree, "_fields", range(len(tree)))
        children = dict(zip(keys, tree.values() if isinstance(tree, dict) else tree, strict=True))
    elif _is_dataclass(tree):
        children = _fields(tree)
    elif not _is_setting(tree):
        yield ".".join(map(str, path)), tree
    for key, child in children.items():
        yield from named_arrays(child, *path, key)


def held_by(leaf: Any, sealed: tuple[type, ...] = ()) -> Iterator[Any]:
    """Yields all that an object that is not a tree holds, but not what the `sealed` kinds do."""
    pending, seen = [leaf], {id(leaf): leaf}
    while pending:
        holder = pending.pop()
        if isinstance(holder, FunctionType):  # its globals are the whole program's
            inner = [*(holder.__closure__ or ()), *(holder.__defaults__ or ())]
        elif is_plain_array(holder) or isinstance(holder, (type, ModuleType, FrameType, *sealed)):
            continue
        else:
            inner = gc.get_referents(holder)
        new = {id(each): each for each in inner if id(each) not in seen}
        seen |= new
        pending += new.values()
        yield from new.values()


def refuse_hidden_uses(tree: Any, arrays: Iterable[Any]) -> None:
    """Refuses a dataclass that also holds one of the tree's arrays where no stand-in can replace
    it, as a stored method or closure does."""
    ids = set(map(id, arrays))
    for dataclass in filter(_is_dataclass, leaves(tree)):
        emptied = tree_map(dropped, dataclass, kept)
        for name, value in (_fields(emptied) | getattr(emptied, "__dict__", {})).items():
            held = (x.weight if isinstance(x, Layer) else x for x in held_by(value, (Layer,)))
            if not ids.isdisjoint(map(id, held)):
                raise TypeError(
                    f"{type(dataclass).__name__}.{name} holds one of the arguments' arrays, whose "
                    "use through it would get no gradient; make it a method or a property"
                )


def with_leaves(tree: Any, new: Iterable[Any], settings: LeafMap | None = None) -> Any:
    remaining = iter(new)
    return tree_map(lambda _: next(remaining), tree, settings)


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
    elif _is_dataclass(tree):
        if not isinstance(cotangents, type(tree)):
            raise TypeError(f"{name} must be a {type(tree).__name__}, as the value is")
        yield from matched(_fields(tree_map(kept, tree, dropped)), _fields(cotangents), name)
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
