"""Runs one step of a language model's decoding as a single CUDA graph.

Dynamo would take a minute to trace every layer. So it traces the model's outline, in which each
block is one opaque call, and the blocks keep the graphs that they share. A step that is observed
notes which graph each block ran. Before a later step is replayed, the outline's guards and every
block's are checked, and the addresses of all their weights make up the recording's key.

The blocks' guards take longer than the step's kernels. If none of the user's code has run since the
last step, only another thread can have changed a block. Then every address is still checked, but
the blocks' guards take turns, one for each token.
"""

import copy
import functools
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node

from normcupy._frameworks.torch.private.capture import children_of
from normcupy._frameworks.torch.private.graphs import FakeTensor
from normcupy._frameworks.torch.private.replay import maybe_mark_dynamic
from normcupy.torch._patch import subclass
from normcupy.torch._patch.block import Block
from normcupy.torch._patch.capture import Graph, Options, Outline
from normcupy.torch._patch.family import Family, Member
from normcupy.torch._patch.gaps import Refusal
from normcupy.torch._patch.report import Reporter
from normcupy.torch._patch.static_cache import Loan, Sizes
from normcupy.torch._replay.interface import NotReplayable
from normcupy.torch._replay.pools import Store
from normcupy.torch._replay.replayer import Replayer, frozen
from normcupy.torch._rewrite.graph.calls import located, name_of
from normcupy.torch._rewrite.graph.sizes import expression
from normcupy.torch._rewrite.graph.tensors import example, symbols_of, tensors_in

_CACHE = "the cache"  # A graph cannot hold the cache itself, so it passes this.
_MASKS = "masking_utils.py"
_MASK_MAKER = re.compile(rf'{_MASKS}", line \d+, in create_(\w*causal)_mask')
_RESHAPING = ("view", "reshape", "size", "getitem")
_current = threading.local()  # Its `step` is the one that this thread is running.


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | tuple | list):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for each in parts for leaf in _leaves(each)]
    return [value]


def _hidden_states(args: Any, kwargs: Any) -> torch.Tensor:
    return next(tensors_in(_leaves((args, kwargs))))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_block(
    path: str, args: tuple[Any, ...], kwargs: dict[str, Any], has_window: bool = False
) -> torch.Tensor:
    if isinstance(hidden := _hidden_states(args, kwargs), FakeTensor):
        return torch.empty_like(hidden)
    return _current.step.call_block(path, args, kwargs, has_window)


@functools.cache
def _opaque(path: str) -> Callable[..., Any]:
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(_CACHE if isinstance(each, Sizes) else each for each in args)
        kwargs = {key: _CACHE if isinstance(each, Sizes) else each for key, each in kwargs.items()}
        return _call_block(path, args, kwargs)

    return forward


def _substitute(model: nn.Module, values: Sequence[Any]) -> Callable[..., Any] | None:
    """Gives the function to trace in place of a block's `forward`, if that is given the cache."""
    if not any(isinstance(each, Sizes) for each in values):
        return None
    if not isinstance(subclass.stand_in_of(values[0], "forward"), Block):  # It is the model's body.
        return None
    named = model.named_modules(remove_duplicate=False)
    paths = [name for name, each in named if each is values[0]]
    if len(paths) != 1:
        raise Refusal("one of its blocks is used in two places.")
    return _opaque(paths[0])


def _outline(
    model: nn.Module, forward: Any, name: str, sliding: Any, mask: Any, position: Any, kwargs: Any
) -> Any:
    cache = Sizes(sliding, position.view(()), mask.shape[1])
    output = forward(model, **{**kwargs, "attention_mask": mask, name: cache})
    return type(output), {key: _CACHE if each is cache else each for key, each in output.items()}


def _require_only_masks(graph: torch.fx.Graph) -> None:
    """Refuses an outline that could tell how far its cache and its mask have been padded. Only
    transformers' own code for masks may use those two, since it allows for that."""
    view, inputs = _current.step.view, graph.find_nodes(op="placeholder")
    masks, positions = (
        [node for node in inputs if node.meta["grapharg"].example is each]
        for each in (view.mask, view.position)
    )
    lengths = {expression(example(node).shape[1]) for node in masks}
    pending = [*masks, *positions, *(n for each, n in symbols_of(graph).items() if each in lengths)]
    while pending:
        user: Node
        for user in pending.pop().users:
            if _MASKS in (user.meta.get("stack_trace") or ""):
                continue
            if name_of(user) not in _RESHAPING:
                raise Refusal(f"it calls {located(user, 'that reads the mask or the position')}.")
            if not isinstance(example(user), int):
                pending.append(user)


def _note_windows(graph: torch.fx.Graph) -> None:
    """Tells each block's call whether its mask has a window. Only the mask hides the padding, and
    the tokens that a sliding layer of the cache would have dropped."""
    origins: dict[Node, set[str]] = {}
    for node in graph.nodes:
        found = {*_MASK_MAKER.findall(node.meta.get("stack_trace") or "")}
        origins[node] = found.union(*(origins[each] for each in node.all_input_nodes))
        if node.target is _call_block:
            if not origins[node]:
                raise Refusal(f"its {node.args[0]} is given none of transformers' causal masks.")
            node.update_kwarg("has_window", "causal" not in origins[node])
            origins[node] = set()


def _prepare(graph: torch.fx.Graph) -> None:
    _require_only_masks(graph)
    _note_windows(graph)


class _BlockCall(NamedTuple):
    """This is how one block ran in an observed step. Guards only look at the layouts of the
    arguments, so those of that step stand for those of the later ones."""

    block: Block
    member: Member
    graph: Graph
    args: Any
    kwargs: Any
    # These are the positions of the graph's inputs that do not come from the outline.
    on_device: list[int]
    symbolic: list[int]
    on_host: list[int]


class _Observed(NamedTuple):
    signature: Hashable  # This stands for the outline's graph, and the numbers that it was given.
    calls: dict[str, _BlockCall]


class _Reads(NamedTuple):
    key: Hashable
    tensors: list[torch.Tensor]


class _Checked(NamedTuple):
    """This is what the blocks read when all their guards were last checked."""

    observed: _Observed
    keys: tuple[Hashable, ...]
    tensors: list[torch.Tensor]
    addresses: list[int]


def _addresses(tensors: list[torch.Tensor]) -> list[int]:
    return [*map(torch.Tensor.data_ptr, tensors)]


class _Step:
    """This is one step in progress. It calls the blocks for the outline's graph."""

    def __init__(self, model: nn.Module, loan: Loan, is_undisturbed: bool) -> None:
        self.model, self.view, self._loan = model, loan.view, loan
        self._is_undisturbed = is_undisturbed
        self._calls: dict[str, _BlockCall] = {}
        self._is_observing = False
        self.status = ""

    def _module(self, path: str) -> Any:
        found: Any = self.model
        for name in path.split("."):
            found = children_of(found)[name]
        return found

    def _with_cache(self, member: Member, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if member.index is None or member.index >= len(self.view.layers):
            raise NotReplayable("one of its blocks has no index in the cache")
        own = self.view.layers[member.index]

        def given(value: Any) -> Any:
            return own if type(value) is str and value == _CACHE else value

        return tuple(map(given, args)), {key: given(each) for key, each in kwargs.items()}

    def call_block(self, path: str, args: Any, kwargs: Any, has_window: bool) -> torch.Tensor:
        module = self._module(path)
        if not self._is_observing:
            block, member, graph, *_ = self._calls[path]
            args, kwargs = self._with_cache(block.member, args, kwargs)
            return block.family.run_unchecked(graph, member, module, args, kwargs)
        block = subclass.stand_in_of(module, "forward")  # type: ignore[assignment]
        if not isinstance(block, Block) or path in self._calls:
            raise NotReplayable(f"its {path} is not patched, or is called twice")
        hidden = _hidden_states(args, kwargs)
        from_outline = {*map(id, leaves := _leaves((args, kwargs)))}
        for mask in tensors_in(leaves):
            if mask.shape[2:] == (1, self.view.length):  # One graph then serves every length.
                maybe_mark_dynamic(mask, 3)
        args, kwargs = self._with_cache(block.member, args, kwargs)
        if self._loan.sliding[block.member.index or 0] and not has_window:
            raise NotReplayable(
                f"its {path} has a sliding window in the cache, but not in its mask"
            )
        (member := copy.copy(block.member)).index = None
        graph = block.family.graph_for(member, module, args, kwargs)
        if graph.replayer is None or graph.has_side_effects:
            reason = graph.why_not_replayed or "it changes a Python object"
            raise NotReplayable(f"its {path} cannot be, because {reason.rstrip('.')}")
        interface = graph.replayer.interface
        inputs: Any = block.family.inputs_of(graph, member, module, args, kwargs)
        own = self.view.layers[block.member.index or 0]
        if {id(inputs[place]) for place in interface.written} != {id(own.keys), id(own.values)}:
            raise NotReplayable(f"its {path} does not update just its own entry in the cache")
        places = [
            p for p in interface.in_place + interface.copied if id(inputs[p]) not in from_outline
        ]
        symbolic = [place for place in places if place in interface.symbolic]
        self._calls[path] = _BlockCall(
            block, member, graph, args, kwargs, places, symbolic, interface.on_host
        )
        result = block.family.run_unchecked(graph, member, module, args, kwargs)
        if type(result) is not torch.Tensor or (result.shape, result.dtype) != (
            hidden.shape,
            hidden.dtype,
        ):
            raise NotReplayable(f"its {path} returns more than its new hidden states")
        return result

    def _reads(self, path: str, call: _BlockCall) -> _Reads | None:
        """Gives all that a block would read, or None if its guards no longer hold."""
        block, member, graph, args, kwargs, on_device, symbolic, on_host = call
        module = self._module(path)
        if subclass.stand_in_of(module, "forward") is not block:
            return None
        if (inputs := block.family.inputs_of(graph, member, module, args, kwargs)) is None:
            return None
        tensors = [inputs[place] for place in on_device]
        layouts = [(inputs[place].shape, inputs[place].stride()) for place in symbolic]
        values = [frozen(inputs[place]) for place in on_host]
        return _Reads((graph, *_addresses(tensors), *layouts, *values), tensors)

    def _key(self, observed: _Observed) -> Hashable:
        """Gives a key for all that the blocks would read, or None if they must be observed anew."""
        loan, view, calls = self._loan, self.view, observed.calls
        if self._is_undisturbed and loan.checked and loan.checked.observed is observed:
            _, keys, tensors, addresses = loan.checked
            turn = loan.tokens % len(keys)
            reads = self._reads(*[*calls.items()][turn])
            if reads and reads.key == keys[turn] and _addresses(tensors) == addresses:
                return view.key
        found = [reads for each in calls.items() if (reads := self._reads(*each))]
        if len(found) < len(calls):
            return None
        keys, tensors = (
            tuple(each.key for each in found),
            [t for each in found for t in each.tensors],
        )
        loan.checked = _Checked(observed, keys, tensors, _addresses(tensors))
        # A frozenset is hashed only once, and the same object is found without a comparison.
        if (key := frozenset([keys])) != view.key:
            view.key = key
        return view.key

    def run(self, replayer: Replayer, inputs: Sequence[Any]) -> Sequence[Any]:
        signature = (replayer, *[frozen(inputs[place]) for place in replayer.interface.on_host])
        observed = self.view.calls
        if observed and observed.signature == signature and (key := self._key(observed)):
            self._calls = observed.calls
            results, self.status = replayer.keyed(key, inputs), replayer.status
        else:
            self._is_observing, self.view.calls = True, None
            results = replayer.run(*inputs)
            if sorted(each.block.member.index or 0 for each in self._calls.values()) != [
                *range(len(self.view.layers))
            ]:
                raise NotReplayable("its blocks and its cache's layers do not match one to one")
            self.view.calls = _Observed(signature, self._calls)
        for each in self._calls.values():
            each.member.reporter.ran(each.graph.fused, each.graph.left)
        return results


def _run_outline(replayer: Replayer, *inputs: Any) -> Sequence[Any]:
    return _current.step.run(replayer, inputs)


class Decoder:
    """A decoder holds the graphs of one model's outline."""

    def __init__(self, store: Store, reporter: Reporter) -> None:
        outline = Outline(_substitute, _call_block, _run_outline)
        options = Options(drops_guards=True, prepare=_prepare, store=store, outline=outline)
        self._family = Family("decoding", options)
        self._member = Member(lambda: _outline, reporter, None)

    def step(
        self,
        model: nn.Module,
        forward: Any,
        name: str,
        loan: Loan,
        kwargs: dict[str, Any],
        is_undisturbed: bool,
    ) -> tuple[Any, str]:
        """Gives what `forward` would for these arguments, and says how it ran. `name` is that of
        the cache among them. If this raises, the cache is as it was.

        `is_undisturbed` says that this thread has run none of the user's code since the last step.
        """
        view, kwargs = loan.view, {**kwargs}
        cache, mask = kwargs.pop(name), kwargs.pop("attention_mask", None)
        view.position.fill_(loan.tokens)
        view.mask[:, : loan.tokens + 1] = 1 if mask is None else mask
        arguments = forward, name, loan.sliding, view.mask, view.position, kwargs
        _current.step = step = _Step(model, loan, is_undisturbed)
        try:
            _, (kind, fields) = self._family.run(self._member, model, model, arguments, {})
        finally:
            _current.step = None
        loan.tokens += 1
        fields = {key: cache if isinstance(each, str) else each for key, each in fields.items()}
        return kind(**fields), step.status
