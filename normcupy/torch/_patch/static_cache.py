"""Keeps a dynamic cache's keys and values at fixed addresses while `generate` decodes.

The cache lends its tensors to a `Loan`, which copies them into longer buffers. The user's cache
stays valid all the while: whoever touches its keys or values ends the loan, and gets tensors of
their own.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from transformers import cache_utils

from normcupy._frameworks.torch.private.replay import maybe_mark_dynamic
from normcupy.torch._replay.interface import NotReplayable

_SHORTEST = 512  # Attention costs little more at this length than at a shorter one.
_LONGEST_SLIDING = 4096  # A sliding layer may always be stored whole up to this length.
_MOST_VIEWS = 64
_WINDOWS = ("sliding_window", "attention_chunk_size")
_LOAN = "_normcupy_loan"
_KINDS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class LayerCache(cache_utils.Cache):
    """A block gets this in place of the cache. Any use but `update` ends its trace."""

    def __init__(self, layer_idx: int, keys: Any, values: Any, position: torch.Tensor) -> None:
        self.layer_idx, self.keys, self.values, self.position = layer_idx, keys, values, position

    @property
    def layers(self) -> Any:  # type: ignore[override]
        raise RuntimeError("a block does more with the cache than update it")

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if layer_idx != self.layer_idx or key_states.shape[2] != 1:
            raise RuntimeError("a block updates another layer's entry in the cache")
        self.keys.index_copy_(2, self.position, key_states)
        self.values.index_copy_(2, self.position, value_states)
        return self.keys, self.values


class _SizesOfLayer(cache_utils.StaticLayer):
    def __init__(self, is_sliding: bool, position: torch.Tensor, length: int) -> None:
        self.is_sliding, self.is_initialized = is_sliding, True
        self.cumulative_length, self.max_cache_len = position, length

    def get_seq_length(self) -> Any:
        return self.cumulative_length


class Sizes(cache_utils.Cache):
    """The code around the blocks gets this in place of the cache, and builds its masks from it. A
    sliding layer is stored whole, so its mask alone makes the window."""

    def __init__(self, sliding: tuple[bool, ...], position: torch.Tensor, length: int) -> None:
        kinds = {each: _SizesOfLayer(each, position, length) for each in (False, True)}
        super().__init__(layers=[kinds[each] for each in sliding])


class View:
    """This is the buffers seen as caches of one batch size and length."""

    def __init__(self, storages: list[Any], likes: list[Any], length: int) -> None:
        self.length, first = length, likes[0]
        self.tensors = [
            like.new_empty(0).set_(storage, 0, (*like.shape[:2], length, like.shape[3]))
            for storage, like in zip(storages, likes, strict=True)
        ]
        self.mask = first.new_zeros((len(first), length), dtype=torch.long)
        self.position = first.new_zeros(1, dtype=torch.long)
        # One graph then serves every length.
        for each in self.tensors:
            maybe_mark_dynamic(each, 2)
        maybe_mark_dynamic(self.mask, 1)
        pairs = enumerate(zip(self.tensors[::2], self.tensors[1::2], strict=True))
        self.layers = [LayerCache(index, *pair, self.position) for index, pair in pairs]
        self.calls: Any = None  # These are the blocks' calls in the latest step that was observed.
        self.key: Hashable = None  # This stands for all that they read.


class Buffers:
    """Buffers serve one call of `generate` at a time, and keep their addresses between calls."""

    def __init__(self) -> None:
        self._storages: list[Any] = []
        self._views: dict[Hashable, View] = {}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes() for each in self._storages)

    def view(self, likes: list[torch.Tensor], length: int) -> View:
        layouts = [(*each.shape[:2], each.shape[3], each.dtype) for each in likes]
        key = (length, torch.is_inference_mode_enabled(), *layouts)
        if key not in self._views:
            sizes = [each[:, :, 0].nbytes * length for each in likes]
            held = [each.nbytes() for each in self._storages]
            if len(held) != len(sizes) or any(map(int.__lt__, held, sizes)):
                self._storages, self._views = [], {}
                made = (likes[0].new_empty(size, dtype=torch.uint8) for size in sizes)
                self._storages = [each.untyped_storage() for each in made]
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            self._views[key] = View(self._storages, likes, length)
        return self._views[key]


def _length_for(tokens: int) -> int:
    """Rounds up to one of a few lengths, since each needs a recording."""
    step = max(_SHORTEST, 1 << max(0, tokens.bit_length() - 2))
    return -(-tokens // step) * step


def _recalling(name: str) -> property:
    def recalled(layer: Any) -> Any:
        vars(layer)[_LOAN].end()
        return layer

    return property(
        lambda layer: getattr(recalled(layer), name),
        lambda layer, value: setattr(recalled(layer), name, value),
    )


@functools.cache
def _lending(kind: type) -> type:
    """Gives the class that a layer has during a loan."""
    names = ("keys", "values", "cumulative_length", "__reduce_ex__")
    namespace: dict[str, Any] = {name: _recalling(name) for name in names}
    namespace["get_seq_length"] = lambda layer: vars(layer)[_LOAN].tokens
    # transformers would register the class as the one for this type of layer.
    return type(kind.__name__, (kind,), namespace | {"_layer_type": None, "layer_type": None})


def is_dynamic(cache: Any) -> bool:
    return type(cache) is cache_utils.DynamicCache


class Loan:
    def __init__(self, cache: Any, buffers: Buffers, config: Any) -> None:
        """Borrows a cache that holds some tokens, or raises NotReplayable. `config` is that of the
        model's decoder."""
        layers = cache.layers
        if cache.offloading or not all(
            type(each) in _KINDS and not getattr(each, "record_past", False) for each in layers
        ):
            raise NotReplayable("its cache has layers other than plain and sliding ones")
        self.tokens: int = cache.get_seq_length()
        tensors: Any = [each for layer in layers for each in (layer.keys, layer.values)]
        if any(layer.get_seq_length() != self.tokens for layer in layers) or not all(
            type(each) is torch.Tensor
            and (each.ndim, each.device) == (4, tensors[0].device)
            and each.numel()
            for each in tensors
        ):
            raise NotReplayable("its cache's layers differ in their lengths or devices")
        length = _length_for(self.tokens + 1)
        self.sliding = tuple(layer.is_sliding for layer in layers)
        windows = [layer.sliding_window for layer in layers if layer.is_sliding]
        if not {*windows} <= {getattr(config, name, None) for name in _WINDOWS}:
            raise NotReplayable("its cache has a sliding window other than the model's")
        if any(length > max(_LONGEST_SLIDING, 2 * window) for window in windows):
            raise NotReplayable("its text is far longer than its sliding window")
        self.view = buffers.view(tensors, length)
        # A mask would not hide a NaN that an earlier call has left.
        for own, given in zip(self.view.tensors, tensors, strict=True):
            own.zero_()[:, :, self.tokens - given.shape[2] : self.tokens] = given
        self.view.mask.zero_()
        self.cache, self._layers = weakref.ref(cache), [*map(weakref.ref, layers)]
        self.is_over = False
        self.checked: Any = None  # The decoder notes here what its guards found.
        for layer in layers:
            vars(layer).update({"keys": None, "values": None, _LOAN: self})
            layer.__class__ = _lending(layer.__class__)

    def is_of(self, cache: Any) -> bool:
        """Whether the cache still has the layers that lent their tensors, in the same order."""
        return cache.layers == [each() for each in self._layers]

    def end(self) -> None:
        """Gives the layers that are still alive what they would hold had they never lent it."""
        if self.is_over:
            return
        for reference, own in zip(self._layers, self.view.layers, strict=True):
            if (layer := reference()) is not None and _LOAN in vars(layer):
                first = max(0, self.tokens - layer.sliding_window + 1) if layer.is_sliding else 0
                tensors = (
                    each[:, :, first : self.tokens].clone() for each in (own.keys, own.values)
                )
                vars(layer).update(zip(("keys", "values"), tensors, strict=True))
                layer.__class__ = type(layer).__base__
                del vars(layer)[_LOAN]
                if layer.is_sliding:
                    layer.cumulative_length = self.tokens
        self.is_over = True
