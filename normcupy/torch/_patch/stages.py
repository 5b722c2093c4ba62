"""Fuses a gate between projections that no graph may hold, such as offloaded ones.

The module's code is captured once for each call of a child with weights. A stage is given what the
earlier calls returned, and gives the next call's arguments. We then make that call, with its hooks.
So an activation that the code computes before its second projection is computed after it, where it
fuses with the product. A branch on a tensor's values ends a stage too, and its result is a bool.

A stage traces all the code before it again. That is allowed only if the code changes nothing and
the graph repeats no work, but for what the latest branch needed. Where a stage fails, the module's
own code starts from the top. It is given the results so far in place of those calls, and draws the
random numbers that the stages drew.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node

from normcupy._frameworks.torch.private import capture as private
from normcupy._frameworks.torch.private import version_of
from normcupy._frameworks.torch.private.capture import children_of
from normcupy.torch._patch import hooks
from normcupy.torch._patch.capture import CaptureFailed, Graph, Options
from normcupy.torch._patch.family import Family, Member
from normcupy.torch._patch.frame import Outcome
from normcupy.torch._patch.gaps import Refusal
from normcupy.torch._patch.report import Cause
from normcupy.torch._rewrite.graph.aliases import storages_of
from normcupy.torch._rewrite.graph.calls import aten_tags, spelling_of
from normcupy.torch._rewrite.graph.effects import NUMBERS
from normcupy.torch._rewrite.graph.tensors import example, is_plain, tensors_in

_REASON = "its code does more than compute between the calls of its children"
_MOST_BRANCHES = 4  # in one call, since each takes a graph
# These functions draw random numbers, though not all of them have an ATen op of the same name.
_DROPOUTS = (
    "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout",
)  # fmt: skip


class _Pause(BaseException):
    """The traced code has reached a call that has not been made."""


class _Tape:
    def __init__(self, results: Sequence[Any]) -> None:
        self.results, self.position = results, 0
        self.pending: Any = None


class _Generators:
    """The states of the host's random generator and of these devices'."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._host = torch.get_rng_state()
        self.devices = {each: torch.get_device_module(each).get_rng_state(each) for each in devices}

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        for device, state in self.devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


class _Call(NamedTuple):
    """Of a child."""

    result: Any
    generators: _Generators | None  # as the stage before it found them, if that drew from them


_tapes: list[_Tape] = []  # it holds one during a trace, and is never really changed
_latest = threading.local()  # its `generators` are those of the stage that has just run


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _given_to_child(args: Any, kwargs: Any, is_pending: bool, is_branch: bool) -> None:
    """Marks a child's arguments in the graph, or a branch's condition."""


@functools.cache  # since Dynamo knows an instance's forward by its address
def _traced_call(name: str | None) -> Callable[..., Any]:
    """A branch has no name."""

    def call(*args: Any, **kwargs: Any) -> Any:
        tape = _tapes[0]
        is_pending = tape.position == len(tape.results)
        _given_to_child(args, kwargs, is_pending, name is None)
        if is_pending:
            tape.pending = name, args, kwargs
            raise _Pause
        tape.position += 1
        return tape.results[tape.position - 1]

    return call


def _until_next_call(module: nn.Module, forward: Any, args: Any, kwargs: Any, *results: Any) -> Any:
    """The next call of a child, or else None and the result."""
    _tapes.append(_Tape(results))
    try:
        result = forward(module, *args, **kwargs)
    except _Pause:
        result = None
    return _tapes.pop().pending, result


def _require_no_effects(outcome: Outcome) -> None:
    if not all(each is _tapes for each in outcome.changed):
        raise Refusal(_REASON)


def _work_behind(nodes: Iterable[Node]) -> set[Node]:
    """The nodes that compute tensors, among these and all that they depend on."""
    found, pending = set(), [*nodes]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return {
        n
        for n in found
        if n.op.startswith("call") and not isinstance(example(n), (*NUMBERS, torch.Size))
    }


def _is_random(node: Node) -> bool:
    name = spelling_of(node)
    if name in _DROPOUTS:
        return [*node.args[2:], node.kwargs.get("training")][0] is not False
    return name == "gumbel_softmax" or torch.Tag.nondeterministic_seeded in aten_tags(name)


def _memory(nodes: Iterable[Node]) -> set[Any]:
    return set().union(*map(storages_of, nodes))


def _keep_own_work(graph: torch.fx.Graph) -> Callable[[], None] | None:
    """Drops what earlier stages have done, and what later ones will."""
    done, decided, given, branches = set[Node](), set[Node](), list[Node](), False
    for mark in graph.find_nodes(op="call_function", target=_given_to_child):
        is_pending, is_branch = mark.args[2:]
        if is_pending and is_branch:
            branches = True
        elif is_pending:
            given = mark.all_input_nodes
        elif is_branch:
            decided |= _work_behind(mark.all_input_nodes)
        else:  # The child may have changed what a condition was computed from.
            done |= decided | _work_behind(mark.all_input_nodes)
        graph.erase_node(mark)
    work, own = _work_behind(graph.nodes), _work_behind(graph.output_node().all_input_nodes)
    postponed = work - done - decided - own
    values = [example(node) for node in work]
    inputs = _memory(graph.find_nodes(op="placeholder"))
    if (
        any(each is None for each in values)  # as a switch of mode or an assignment has
        or not all(map(is_plain, tensors_in([*map(example, graph.nodes)])))
        or any(isinstance(each, torch.Tensor) and version_of(each) for each in values)
        or not _memory(own & done) <= inputs  # a view is no work
        or any(map(_is_random, work - done if branches else postponed))
        # The child may update its argument in place.
        or _memory(given) & _memory(n for each in postponed for n in each.all_input_nodes)
    ):
        raise Refusal(_REASON)
    for node in reversed(graph.nodes):
        if node.op.startswith("call") and not node.users:
            graph.erase_node(node)
    if not any(map(_is_random, own)):
        return None
    tensors = (each for each in map(example, own) if isinstance(each, torch.Tensor))
    devices = {each.device for each in tensors if not (each.is_cpu or each.is_meta)}
    return lambda: setattr(_latest, "generators", _Generators(devices))


def _stand_in(child: nn.Module, forward: Callable[..., Any]) -> Any:
    """It has the child's class and attributes, and `forward` in place of a call with hooks."""
    duplicate = private.shallow_copy(child)
    private.call_forward_directly(duplicate)
    vars(duplicate)["forward"] = forward
    return duplicate


def _has_weights(child: nn.Module | None) -> bool:
    return (
        child is not None
        and type(child).__call__ is nn.Module.__call__
        and next(child.parameters(), None) is not None
    )


class Stages:
    """The families of each stage, which like modules share."""

    def __init__(self, name: str) -> None:
        self._name, self._families = name, dict[int, Family]()
        self._obstacle: str | None = None

    def _family(self, stage: int) -> Family:
        options = Options(
            check=_require_no_effects, prepare=_keep_own_work, decide=_traced_call(None)
        )
        return self._families.get(stage) or self._families.setdefault(
            stage, Family(self._name, options)
        )

    def run(
        self, whole: Member, module: nn.Module, args: Any, kwargs: Any
    ) -> tuple[list[Graph], Any]:
        """The graphs that ran, and the result. It raises CaptureFailed only before any effect."""
        member = Member(lambda: _until_next_call, whole.reporter, None)
        member.key = whole.key
        member.called = [name for name, child in children_of(module).items() if _has_weights(child)]
        member.obstacle, arguments = self._obstacle, (whole.forward(), args, kwargs)
        graphs: list[Graph] = []
        results: list[Any] = []
        calls: list[_Call] = []
        earlier = view = _view(module, member)
        while True:
            family, given = self._family(len(results)), (*arguments, *results)
            _latest.generators = None
            try:
                graph, (pending, result) = family.run(member, module, view, given, {})
            except CaptureFailed as failure:
                if not calls:
                    raise
                is_lasting = failure.cause is Cause.CODE
                break
            graphs.append(graph)
            generators, member.latest = _latest.generators, None
            if pending is None:
                return graphs, result
            if pending[0] is None:
                results.append(bool(pending[1][0]))
                if len(results) - len(calls) > _MOST_BRANCHES:
                    member.obstacle = self._obstacle = _REASON
                continue
            results.append(getattr(module, pending[0])(*pending[1], **pending[2]))
            calls.append(_Call(results[-1], generators))
            pending = None
            earlier, view = view, _view(module, member)
            call = {"forward": _until_next_call, "module": view, "args": given, "kwargs": {}}
            if not graph.suits(call):
                member.obstacle = "a child has changed what the code read before calling it"
        results.clear()
        result = _finish(module, earlier, member, calls, arguments)
        if is_lasting:  # and the input was not at fault
            self._obstacle = _REASON
        return graphs, result


def _view(module: nn.Module, member: Member) -> Any:
    """A copy of the module, whose calls of children with weights go to a tape."""
    view = private.shallow_copy(module)
    for name, child in children_of(module).items():
        if child is not None:
            is_called = name in member.called
            children_of(view)[name] = (
                _stand_in(child, _traced_call(name)) if is_called else _unwrapped(child)
            )
    return view


def _unwrapped(module: nn.Module) -> nn.Module:
    """Its input comes from a sibling, and so is on the right device already."""
    if not hooks.only_moves_inputs(module):
        return module
    duplicate = private.shallow_copy(module)
    del vars(duplicate)["forward"]
    children_of(duplicate).update({k: _unwrapped(v) for k, v in children_of(module).items() if v})
    return duplicate


def _finish(module: nn.Module, view: Any, member: Member, calls: list[_Call], call: Any) -> Any:
    """Runs the module's own code on the view. Once the results are used up, the view shares the
    module's attributes, so that what the code reads and sets from there on is the module's."""
    forward, args, kwargs = call
    stand_ins = {name: children_of(view)[name] for name in member.called}
    drawn = [each.generators for each in calls if each.generators]
    now = _Generators({device for each in drawn for device in each.devices}) if drawn else None

    def rewind() -> None:
        if generators := calls[0].generators if calls else now:
            generators.restore()

    def replaying(name: str) -> Callable[..., Any]:
        def child(*args: Any, **kwargs: Any) -> Any:
            if not calls:
                return getattr(module, name)(*args, **kwargs)
            if len(calls) == 1:
                view.__dict__ = vars(module)
                for key, each in stand_ins.items():
                    vars(each).update(vars(_stand_in(getattr(module, key), each.forward)))
            result = calls.pop(0).result
            rewind()
            return result

        return child

    for name, each in stand_ins.items():
        vars(each)["forward"] = replaying(name)
    rewind()
    return forward(view, *args, **kwargs)
