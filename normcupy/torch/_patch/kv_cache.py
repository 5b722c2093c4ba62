"""Lets layers that each use their own entry of a key-value cache share one graph.

Dynamo would guard on the value of a layer's index. So it is told to treat the index as a symbol,
and while a graph runs, the cache's lists and dicts are replaced by views that hold the layer's own
entry apart. The guard is then only that the index asked for is the view's.

A view imitates subscripts, `len` and `get`, and nothing else. If a trace does anything else with
one, that container gets no view from then on, and its layers take a graph each.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from normcupy._frameworks.torch.private.capture import mark_static_address
from normcupy.torch._patch.frame import TraceSummary
from normcupy.torch._patch.gaps import Refusal

_NO_CACHE = {torch.Tensor, tuple, bool, int, float, str, type(None)}  # These types are no cache.
_CONTAINERS = {list, dict}
# An encoder-decoder's cache holds these two.
_PARTS = {"self_attention_cache", "cross_attention_cache"}
# Traced code may read these attributes of a view, and use it in these instructions.
_ATTRIBUTES = ("entries", "layer_idx", "own", "get")
_HARMLESS = re.compile(r"BINARY_SUBSCR|STORE_FAST.*|POP_TOP|IS_OP|POP_JUMP.*_NONE|BUILD_\w*MAP")


class CannotImitate(Refusal):
    """The code uses a view in a way that only its container allows. The argument is that
    container's name."""


class Unsuitable(Exception):
    """No graph can serve this cache. The message says why."""


class View:
    """A view replaces the container at `place[name]` while a graph runs. Only traced code ever sees
    it."""

    def __init__(self, place: Any, name: Any, layer_idx: int) -> None:
        self.place, self.name, self.entries, self.layer_idx = place, name, place[name], layer_idx

    def refuse(self) -> Any:
        """Ends the trace. `check_use` raises as soon as the traced code looks this method up."""
        raise CannotImitate(self.name)

    def close(self) -> None:
        self.place[self.name] = self.entries


class _ListView(View):
    def __init__(self, place: Any, name: Any, layer_idx: int) -> None:
        self.place, self.name, self.entries, self.layer_idx = place, name, place[name], layer_idx
        self.own = self.entries[layer_idx]
        self._was_empty = not getattr(self.own, "is_initialized", True)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int):
            self.refuse()
        if index == self.layer_idx or index + len(self.entries) == self.layer_idx:
            return self.own
        return self.entries[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if not isinstance(index, int) or index != self.layer_idx:
            self.refuse()
        self.own = value

    def __len__(self) -> int:
        return len(self.entries)

    def close(self) -> None:
        self.place[self.name], self.entries[self.layer_idx] = self.entries, self.own
        # A static layer marks its new tensors for CUDA graphs, but not while it is being traced.
        if self._was_empty and getattr(self.own, "is_compileable", False):
            for value in vars(self.own).values():
                if isinstance(value, torch.Tensor):
                    mark_static_address(value)


class _DictView(View):
    def __init__(self, place: Any, name: Any, layer_idx: int) -> None:
        super().__init__(place, name, layer_idx)
        self.own = [self.entries[layer_idx]] if layer_idx in self.entries else []

    def get(self, key: Any, default: Any = None, /) -> Any:
        if not isinstance(key, int) or key != self.layer_idx:
            self.refuse()
        return self.own[0] if self.own else default

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, int) or key != self.layer_idx or not self.own:
            self.refuse()
        return self.own[0]

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, int) or key != self.layer_idx:
            self.refuse()
        self.own = [value]

    def __contains__(self, key: Any) -> bool:
        if not isinstance(key, int) or key != self.layer_idx:
            self.refuse()
        return bool(self.own)

    def close(self) -> None:
        super().close()
        if self.own:
            self.entries[self.layer_idx] = self.own[0]


def check_use(view: View, operation: str, detail: Any) -> None:
    """Refuses whatever the container itself might answer differently."""
    is_dict = isinstance(view, _DictView)
    if operation in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
        is_imitated = detail in _ATTRIBUTES and hasattr(view, detail)
    elif operation == "CALL":
        is_imitated = detail is len and not is_dict
    elif operation == "STORE_SUBSCR":
        is_imitated = detail == 2  # The second operand popped is the container.
    elif operation == "CONTAINS_OP":
        is_imitated = is_dict
    else:
        is_imitated = bool(_HARMLESS.fullmatch(operation))
    if not is_imitated:
        raise CannotImitate(view.name)


def check_trace(views: Sequence[View], summary: TraceSummary) -> None:
    """Refuses a view that outlives the call. It also refuses one whose container or entries the
    code reached in another way, since no guard would say in which layer the two are the same."""
    for view in views:
        entries = view.entries.values() if isinstance(view, _DictView) else view.entries
        shared = {id(view.entries), *(id(each) for each in entries if type(each) not in _NO_CACHE)}
        others = (value for way, value in summary.read if not re.search(r"\.(entries|own)\b", way))
        if any(each is view for each in summary.kept) or not shared.isdisjoint(map(id, others)):
            raise CannotImitate(view.name)


def _find(place: Any, items: Any, index: int, refused: Collection[Any], views: list[View]) -> None:
    for name, value in items:
        if (kind := type(value)) in _NO_CACHE:
            continue
        if kind is list:
            if len(value) <= index and name == "layers":
                raise Unsuitable(
                    "its cache has no layer for it yet. Give the cache a config when you make it."
                )
            if len(value) > index and name not in refused:
                views.append(_ListView(place, name, index))
        elif kind is dict:
            if type(next(iter(value), 0)) is int and name not in refused:
                views.append(_DictView(place, name, index))
        elif hasattr(kind, "get_seq_length") or "Cache" in kind.__name__:
            attributes = getattr(value, "__dict__", {})
            if attributes.get("offloading"):
                raise Unsuitable(
                    "its cache moves layers between devices on a stream of its own. "
                    "To capture it whole, use a cache that does not offload."
                )
            own = [(k, v) for k, v in attributes.items() if type(v) in _CONTAINERS or k in _PARTS]
            _find(attributes, own, index, refused, views)


def open_views(
    args: Sequence[Any], kwargs: dict[str, Any], index: int, refused: Collection[Any]
) -> tuple[Sequence[Any], dict[str, Any], list[View]]:
    """Puts views in place of the caches' containers. It gives the arguments for a graph, and the
    views, which the caller must close."""
    views: list[View] = []
    if not _NO_CACHE.issuperset(map(type, args)):
        _find(args := [*args], enumerate(args), index, refused, views)
    if not _NO_CACHE.issuperset(map(type, kwargs.values())):
        _find(kwargs := {**kwargs}, kwargs.items(), index, refused, views)
    if len(views) > 1:  # A container that has two names is left as it is.
        known = [id(view.entries) for view in views]
        views = [view for view in views if known.count(id(view.entries)) == 1]
    for view in views:
        view.place[view.name] = view
    return tuple(args), kwargs, views
