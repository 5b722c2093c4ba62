"""Fuses the code between projections that no graph may hold, such as offloaded ones.

The module's code is cut into stages at each call of a child with weights, and at each branch on a
tensor's values. A stage is a graph. It is given what the earlier calls returned, and gives the
arguments of the next call, which we then make with its hooks. A stage computes only what that call
needs. So an activation that the code computes before its second projection is put off until after
it, where it fuses with the product.

Each stage traces the code from the top. That is allowed only if the code has no side effects and
the graph repeats no work, except what the latest branch needed. If a stage cannot be captured, the
module's own code starts from the top. It is given the results so far in place of those calls, and
draws the same random numbers as the stages did.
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
from normcupy.torch._patch.frame import TraceSummary
from normcupy.torch._patch.gaps import Refusal
from normcupy.torch._patch.report import Cause
from normcupy.torch._rewrite.graph.aliases import storages_of
from normcupy.torch._rewrite.graph.calls import is_random
from normcupy.torch._rewrite.graph.effects import NUMBERS
from normcupy.torch._rewrite.graph.tensors import example, is_plain, tensors_in

_REASON = "its code does more than compute between the calls of its children"
_MOST_BRANCHES = 4  # One call may take this many branches, since each needs a graph.


class _Pause(BaseException):
    """The traced code has reached a call that has not been made."""


class _Tape:
    """A tape holds the results of the calls and branches so far, and the call that comes next."""

    def __init__(self, results: Sequence[Any]) -> None:
        self.results, self.position = results, 0
        self.pending: Any = None


class _Generators:
    """This holds the states of the host's random generator and of some devices'."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._host = torch.get_rng_state()
        self.devices = {each: torch.get_device_module(each).get_rng_state(each) for each in devices}

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        for device, state in self.devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


class _Call(NamedTuple):
    """This records a finished call of a child."""

    result: Any
    # If the stage before the call drew random numbers, these are the states that it started from.
    generators: _Generators | None


_tapes: list[_Tape] = []  # This holds a tape during a trace, and is empty at all other times.
_latest = threading.local()  # Its `generators` are those of the stage that has just run.


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _given_to_child(args: Any, kwargs: Any, is_pending: bool, is_branch: bool) -> None:
    """Marks a child's arguments in the graph, or a branch's condition."""


@functools.cache  # Dynamo guards an instance's forward by its address.
def _traced_call(name: str | None) -> Callable[..., Any]:
    """Gives the function that is traced in place of a call of this child, or of a branch if `name`
    is None. It returns the tape's next result, or pauses the code if there is none."""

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
    """Runs the code as far as the results so far allow. It gives the next call and None, or at the
    end None and the code's result."""
    _tapes.append(_Tape(results))
    try:
        result = forward(module, *args, **kwargs)
    except _Pause:
        result = None
    return _tapes.pop().pending, result


def _require_no_effects(summary: TraceSummary) -> None:
    if not all(each is _tapes for each in summary.changed):
        raise Refusal(_REASON)


def _tensor_ancestors(nodes: Iterable[Node]) -> set[Node]:
    """Gives the nodes that compute tensors, among these nodes and all that they depend on."""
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


def _memory(nodes: Iterable[Node]) -> set[Any]:
    return set().union(*map(storages_of, nodes))


def _keep_own_work(graph: torch.fx.Graph) -> Callable[[], None] | None:
    """Drops from a stage's graph what earlier stages have done and what later ones will do, or
    refuses the stage if that is not safe. If the stage draws random numbers, this gives a function
    that saves the generators' states."""
    done, decided, given, branches = set[Node](), set[Node](), list[Node](), False
    for mark in graph.find_nodes(op="call_function", target=_given_to_child):
        is_pending, is_branch = mark.args[2:]
        if is_pending and is_branch:
            branches = True
        elif is_pending:
            given = mark.all_input_nodes
        elif is_branch:
            decided |= _tensor_ancestors(mark.all_input_nodes)
        else:  # The child may have changed what a condition was computed from.
            done |= decided | _tensor_ancestors(mark.all_input_nodes)
        graph.erase_node(mark)
    work, own = (
        _tensor_ancestors(graph.nodes),
        _tensor_ancestors(graph.output_node().all_input_nodes),
    )
    postponed = work - done - decided - own
    values = [example(node) for node in work]
    inputs = _memory(graph.find_nodes(op="placeholder"))
    if (
        any(each is None for each in values)  # A switch of mode or an assignment has no value.
        or not all(map(is_plain, tensors_in([*map(example, graph.nodes)])))
        or any(isinstance(each, torch.Tensor) and version_of(each) for each in values)
        or not _memory(own & done) <= inputs  # Only views of inputs may be repeated.
        or any(map(is_random, work - done if branches else postponed))
        # The child may update its argument in place.
        or _memory(given) & _memory(n for each in postponed for n in each.all_input_nodes)
    ):
        raise Refusal(_REASON)
    for node in reversed(graph.nodes):
        if node.op.startswith("call") and not node.users:
            graph.erase_node(node)
    if not any(map(is_random, own)):
        return None
    tensors = (each for each in map(example, own) if isinstance(each, torch.Tensor))
    devices = {each.device for each in tensors if not (each.is_cpu or each.is_meta)}
    return lambda: setattr(_latest, "generators", _Generators(devices))


def _stand_in(child: nn.Module, forward: Callable[..., Any]) -> Any:
    """Gives a copy of the child, whose call runs only this `forward`."""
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
    """This holds a family for each stage, which like modules share."""

    def __init__(self, name: str) -> None:
        self._name, self._families = name, dict[int, Family]()
        self._obstacle: str | None = None

    def _family(self, stage: int) -> Family:
        options = Options(
            check=_require_no_effects, prepare=_keep_own_work, on_branch=_traced_call(None)
        )
        return self._families.get(stage) or self._families.setdefault(
            stage, Family(self._name, options)
        )

    def run(
        self, whole: Member, module: nn.Module, args: Any, kwargs: Any
    ) -> tuple[list[Graph], Any]:
        """Runs the module in stages, and gives the graphs that ran and the result. It raises
        CaptureFailed only before any child has been called."""
        member = Member(lambda: _until_next_call, whole.reporter, None)
        member.key = whole.key
        member.called = [name for name, child in children_of(module).items() if _has_weights(child)]
        member.obstacle, arguments = self._obstacle, (whole.forward(), args, kwargs)
        graphs: list[Graph] = []
        results: list[Any] = []
        calls: list[_Call] = []
        earlier = view = _taped_copy(module, member)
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
            earlier, view = view, _taped_copy(module, member)
            call = {"forward": _until_next_call, "module": view, "args": given, "kwargs": {}}
            if not graph.accepts(call):
                member.obstacle = "a child has changed what the code read before calling it"
        results.clear()
        result = _finish(module, earlier, member, calls, arguments)
        if is_lasting:  # The code has just run, so the fault was not in the input.
            self._obstacle = _REASON
        return graphs, result


def _taped_copy(module: nn.Module, member: Member) -> Any:
    """Gives a copy of the module, whose calls of children with weights go to a tape."""
    view = private.shallow_copy(module)
    for name, child in children_of(module).items():
        if child is not None:
            is_called = name in member.called
            children_of(view)[name] = (
                _stand_in(child, _traced_call(name)) if is_called else _unwrapped(child)
            )
    return view


def _unwrapped(module: nn.Module) -> nn.Module:
    """Gives the module without accelerate's wrapper, if that only moves inputs. They come from a
    sibling, and so are on the right device already."""
    if not hooks.only_moves_inputs(module):
        return module
    duplicate = private.shallow_copy(module)
    del vars(duplicate)["forward"]
    children_of(duplicate).update({k: _unwrapped(v) for k, v in children_of(module).items() if v})
    return duplicate


def _finish(module: nn.Module, view: Any, member: Member, calls: list[_Call], call: Any) -> Any:
    """Runs the module's own code on its copy, `view`, with the results of `calls` in place of those
    calls. Once they are used up, the copy shares the module's attributes, so that what the code
    reads and sets from there on is the module's."""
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
