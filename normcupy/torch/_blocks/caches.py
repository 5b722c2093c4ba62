"""Lets layers that index a key-value cache by their `layer_idx` share one graph.

Dynamo would guard on the index's value. So it is told to treat every `layer_idx` as a symbol, and
while a graph runs, the cache's per-layer containers are replaced by views that hold the block's own
entry apart. The guard is then only that the index asked for is the view's. Any other use of the
index guards on its value as usual, and is merely compiled once for each layer.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

SYMBOLIC_SOURCES = r".*\.layer_idx$"
_USUAL = {torch.Tensor, tuple, bool, type(None)}
_PARTS = ("self_attention_cache", "cross_attention_cache")  # of an encoder-decoder's cache


def layer_index(block: nn.Module) -> int | None:
    """Nothing is wrong if a block asks for another layer's entry: that only takes more graphs."""
    indices = (vars(module).get("layer_idx") for module in block.modules())
    return next((index for index in indices if type(index) is int and index >= 0), None)


class _ListView:
    """Only captured code sees it, so a method that it lacks fails a capture and not a call."""

    def __init__(self, entries: list[Any], layer_idx: int) -> None:
        self.entries, self.layer_idx, self.own = entries, layer_idx, entries[layer_idx]
        self._was_empty = not getattr(self.own, "is_initialized", True)

    def __getitem__(self, index: Any) -> Any:
        return self.own if index == self.layer_idx else self.entries[index]

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Any:
        return iter(self.entries)

    def close(self) -> list[Any]:
        # A static layer marks its new tensors for CUDA graphs, but not while it is being traced.
        if self._was_empty and getattr(self.own, "is_compileable", False):
            for value in vars(self.own).values():
                if isinstance(value, torch.Tensor):
                    torch._dynamo.mark_static_address(value)
        return self.entries


class _DictView:
    __iter__ = None  # or Python would iterate by __getitem__

    def __init__(self, entries: dict[Any, Any], layer_idx: int) -> None:
        self.entries, self.layer_idx = entries, layer_idx
        self.own = [entries[layer_idx]] if layer_idx in entries else []

    def get(self, key: Any, default: Any = None) -> Any:
        if key == self.layer_idx:
            return self.own[0] if self.own else default
        return self.entries.get(key, default)

    def __getitem__(self, key: Any) -> Any:
        return self.own[0] if key == self.layer_idx else self.entries[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if key == self.layer_idx:
            self.own = [value]
        else:
            self.entries[key] = value

    def close(self) -> dict[Any, Any]:
        if self.own:
            self.entries[self.layer_idx] = self.own[0]
        return self.entries


def find_caches(values: Iterable[Any]) -> list[dict[str, Any]]:
    """The attributes of each cache among a call's arguments."""
    found = []
    for value in values:
        if type(value) not in _USUAL and hasattr(type(value), "get_seq_length"):
            found.append(attributes := getattr(value, "__dict__", {}))
            if _PARTS[0] in attributes:
                found += find_caches(map(attributes.get, _PARTS))
    return found


def obstacle(caches: list[dict[str, Any]], index: int) -> str | None:
    for cache in caches:
        if cache.get("offloading"):
            return "its cache moves layers between devices on a stream of its own"
        if type(layers := cache.get("layers")) is list and len(layers) <= index:
            return "its cache has no layer for it yet, as one made without a config has not"
    return None


def open_views(caches: list[dict[str, Any]], index: int) -> None:
    for cache in caches:
        if type(layers := cache.get("layers")) is list:
            cache["layers"] = _ListView(layers, index)
        if type(updated := cache.get("is_updated")) is dict:
            cache["is_updated"] = _DictView(updated, index)


def close_views(caches: list[dict[str, Any]]) -> None:
    for cache in caches:
        for name in ("layers", "is_updated"):
            if isinstance(view := cache.get(name), (_ListView, _DictView)):
                cache[name] = view.close()
