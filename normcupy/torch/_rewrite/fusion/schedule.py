"""Writes the new graph.

A light node is put off until something else needs its tensor. It then runs as one region with all
the light nodes behind it. A tensor may be made with other strides than the model gives it, and is
then copied into the model's for any reader that could tell.
"""

import contextlib
import logging
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from normcupy.torch._rewrite.fusion.dataflow import IGNORE_LAYOUTS, Dataflow, takes_any_layout
from normcupy.torch._rewrite.fusion.description import describe_group_norm
from normcupy.torch._rewrite.fusion.fallback import Fallback, checked_group_norm
from normcupy.torch._rewrite.fusion.grouping import Group, dropout_ahead, group, must_run_first
from normcupy.torch._rewrite.fusion.kernels import Unsuited
from normcupy.torch._rewrite.fusion.lowering import MustStore
from normcupy.torch._rewrite.fusion.policy import Policy
from normcupy.torch._rewrite.fusion.region import Region
from normcupy.torch._rewrite.graph import verify
from normcupy.torch._rewrite.graph.calls import CONVOLUTIONS, REROUTED, copy_node, located, name_of
from normcupy.torch._rewrite.graph.effects import Kind, declared, effect_of, is_barrier
from normcupy.torch._rewrite.graph.gradient_paths import SOURCES
from normcupy.torch._rewrite.graph.sizes import known
from normcupy.torch._rewrite.graph.tensors import (
    TensorMeta,
    channels_last,
    example,
    float_meta,
    meta,
    set_meta,
    symbols_of,
)
from normcupy.torch._rewrite.passes.spelling import held_number
from normcupy.torch._rewrite.runtime.strides import in_order

_Take = Callable[[], Node]  # gives a tensor of the new graph, for one more reader


@declared(Kind.FRESH)
def pending_region(*inputs: Any) -> Any:
    """Stands for a region's function in the new graph, until `Schedule.finish` replaces it."""
    raise NotImplementedError


def holding_sizes(like: torch.Tensor, *sizes: Any) -> torch.Tensor:
    """Makes a tensor whose shape carries these sizes to an op. Each is increased by 1, since an op
    takes an empty input to mean an empty call."""
    return like.new_empty_strided([n + 1 for n in sizes], [0] * len(sizes), dtype=torch.float32)


class Schedule:
    def __init__(self, graph: Graph, is_worthwhile: Policy, under_aot_autograd: bool) -> None:
        """`under_aot_autograd` says that autograd will see the whole graph as one node."""
        self._flow = flow = Dataflow(graph, under_aot_autograd)
        self.graph = Graph()
        self.regions: dict[Node, Region] = {}  # by the node that is to call each
        self.fused: list[str] = []
        self.left = flow.left
        self._fallbacks: dict[Node, Fallback] = {}
        self._group_norms: dict[Node, Callable[..., Any]] = {}
        self._is_worthwhile = is_worthwhile
        self._symbols = {s: n for s, n in symbols_of(graph).items() if known(example(n) >= 0)}
        self._values: dict[Node, _Take] = {}
        self._passed: dict[Node, _Take] = {}
        self._restored: dict[Node, Node] = {}
        self._sizes: dict[Any, Node] = {}
        self._outputs: dict[tuple[Node, int], Node] = {}
        self._latest: tuple[Node, Group] | None = None
        self._waiting: list[Node] = []
        for flow.now in graph.nodes:
            self._visit(flow.now)

    def finish(self, functions: Mapping[Node, Callable[..., Any]]) -> None:
        """Takes the function that runs each region, and makes the graph ready to run."""
        for call, function in functions.items():
            fallback = self._fallbacks.get(call)
            call.target = fallback.around(function, self.regions[call]) if fallback else function
        for call, function in self._group_norms.items():
            call.target, call.kwargs = function, {}
        for node in self.graph.find_nodes(op="call_function", target=held_number):
            if not node.users:
                self.graph.erase_node(node)
        for node in self.graph.nodes:
            node.meta.pop(verify.ORIGINS, None)

    def _visit(self, node: Node) -> None:
        flow = self._flow
        if node in flow.splits:
            return
        if node in flow.light:
            self._waiting.append(node)
            while first := must_run_first(flow, node):
                self._make(first, exact=False)
        else:
            if is_barrier(node):
                self._catch_up()
            self._run_in_torch(node, exact=not takes_any_layout(node))
        # All its readers must share the one tensor that is updated, or that the caller holds.
        if flow.aliases.is_written(node) or flow.escapes(node):
            new = self._get(node, exact=True)
            self._set(node, lambda: new, None)

    def _catch_up(self) -> None:
        """Runs the light nodes that were put off and are still needed, before a tensor or a mode
        changes."""
        flow = self._flow
        while self._waiting:
            if flow.is_needed(node := self._waiting.pop()):
                self._make(node, exact=not flow.are_strides_unobserved(node))
        seen = [
            n
            for n in flow.changed_layouts
            if flow.is_needed(n) and not flow.are_strides_unobserved(n)
        ]
        self._restored = {node: self._get(node, exact=True) for node in seen}
        self._sizes.clear()

    def _set(self, node: Node, take: _Take, layout: TensorMeta | None) -> None:
        self._values[node] = take
        self._flow.made.add(node)
        self._flow.changed_layouts.pop(node, None)
        if layout:
            self._flow.changed_layouts[node] = layout

    @staticmethod
    def _may_alias(node: Node) -> bool:
        return bool(effect_of(node).aliases)

    def _get(self, node: Node, exact: bool) -> Node:
        """Gives the node's tensor in the new graph. If `exact`, it has the model's strides."""
        self._make(node, exact)
        if not exact or node not in self._flow.changed_layouts:
            return self._values[node]()
        if node not in self._restored:
            self._restored[node] = (
                self._copy(node, exact=True) if self._may_alias(node) else self._in_order(node)
            )
        return self._restored[node]

    def _in_order(self, node: Node) -> Node:
        arguments = self._values[node](), meta(node).order
        return set_meta(self.graph.call_function(in_order, arguments), meta(node))

    def _group(self, node: Node) -> Group:
        """Makes the node's region. A fault of ours in one region leaves only that region to
        torch."""
        try:
            return group(self._flow, node, self._is_worthwhile)
        except (MustStore, Unsuited):
            raise
        except Exception as error:
            if verify.IS_ON:
                raise
            logging.getLogger("normcupy").warning(located(node, "it is not fused"), exc_info=True)
            raise Unsuited(f"fusing it raised {type(error).__name__}: {error}") from None

    def _make_with_dropout(self, node: Node) -> bool:
        """Makes the node together with a later dropout of it, if one region can store both."""
        if steps := dropout_ahead(self._flow, node):
            with contextlib.suppress(MustStore, Unsuited):
                if node in (found := self._group(steps[-1])).results:
                    self._call(found)
                    self._flow.made.update(steps)
                    return True
        return False

    def _make(self, node: Node, exact: bool) -> None:
        while node not in self._values:
            try:
                if node in self._flow.splits or self._flow.is_view(node):
                    raise Unsuited
                if not self._make_with_dropout(node):
                    self._call(self._group(node))
                return
            except MustStore as error:
                first, reasons = error.node, tuple[str, ...]()
            except Unsuited as error:
                first, reasons = node, error.args
            self.left += [located(node, reason) for reason in reasons]
            if first is node:
                self._run_in_torch(node, exact and self._may_alias(node))
            else:
                self._make(first, exact=False)

    def _copy(self, node: Node, exact: bool) -> Node:
        flow = self._flow
        is_heavy = node not in flow.light and node not in flow.splits

        def is_exact(source: Node) -> bool:
            return exact or (is_heavy and source is not node.args[0])

        def get(source: Node) -> Node:
            if source in self._passed and not (exact or is_heavy or self._may_alias(node)):
                return self._passed[source]()
            return self._get(source, is_exact(source))

        for source in sorted(node.all_input_nodes)[::-1]:  # A later one may store an earlier one.
            self._make(source, is_exact(source))
        new = copy_node(self.graph, node, get)
        new.meta[verify.ORIGINS] = [] if self._may_alias(node) and not is_heavy else [node]
        if SOURCES in node.meta:
            new.meta[SOURCES] = [self._values[each]() for each in node.meta[SOURCES]]
        return new

    def _run_in_torch(self, node: Node, exact: bool) -> None:
        flow, name = self._flow, name_of(node)
        exact = exact or node in flow.guessed or name == "complex_product"
        new, layout = self._copy(node, exact), None
        given = node.all_input_nodes if node in flow.light else node.all_input_nodes[:1]
        changed = [
            flow.changed_layouts[each]
            for each in given
            if each in flow.changed_layouts and not exact
        ]
        is_idle = name == "dropout" and node in flow.light
        # If readers shared the cast, autograd would add their gradients in the narrow dtype.
        is_idle |= name == "autocast" and meta(node).requires_grad
        if name == "fused_group_norm":
            self.fused.append(describe_group_norm(node))
        if name == "fused_cross_entropy":
            self.fused.append("soft cap + " * bool(node.kwargs["softcap"]) + "cross-entropy")
        if name == "fused_group_norm" and node in flow.guessed:
            self._group_norms[new] = checked_group_norm(node, flow.guessed)
        elif name == "fused_group_norm":
            layout = meta(node).in_order(flow.layout(given[0]).order)
        elif name in REROUTED:
            layout = meta(node)
        elif changed and name in CONVOLUTIONS and changed[0].is_channels_last:
            layout = meta(node).in_order(channels_last(meta(node).ndim))
        elif changed and name in ("dropout", "contiguous") and flow.is_view(node):
            is_idle, layout = True, changed[0]
        elif changed and name not in IGNORE_LAYOUTS:
            layout = float_meta(node) or changed[0]
            if name in ("view", "view_as"):  # Its source's strides may not allow a view.
                new.target = name.replace("view", "reshape")
        if is_idle:
            new, idle = new.all_input_nodes[0], new
            self.graph.erase_node(idle)
        self._set(node, lambda: new, layout)

    def _call(self, found: Group) -> None:
        region, cone, _, results, description = found
        if not {*region.symbols} <= {*self._symbols}:
            raise Unsuited("its sizes do not follow from those of the graph's inputs")
        fallback = None if self._flow.guessed.isdisjoint(results) else Fallback(self._flow, found)
        twin = None if fallback else self._twin_of(found)
        if twin:
            self._join(twin, found)
        call = twin or self._new_call(found, fallback)
        self._latest = None if fallback else (call, found)
        call.meta.setdefault(verify.ORIGINS, []).extend(n for n in cone if not self._may_alias(n))
        self.fused.append(description)
        for place, (node, layout) in enumerate(zip(results, region.results, strict=True)):
            take: _Take = partial(self._output, call, place + bool(twin))
            if place in region.passed:
                self._passed[node] = take
                if not all(getattr(each, "is_copy", False) for each in cone.values()):
                    self._flow.passed.add(node)
            else:
                self._set(node, take, None if layout.order == meta(node).order else layout)

    def _input(self, node: Node) -> Node:
        return self._passed.get(node, self._values[node])()

    def _new_call(self, found: Group, fallback: Fallback | None) -> Node:
        region, arguments = found.region, [*map(self._input, found.inputs)]
        if region.symbols:
            key = region.symbols, region.results[0].device
            if key not in self._sizes:
                sizes = [self._get(self._symbols[each], True) for each in region.symbols]
                self._sizes[key] = self.graph.call_function(holding_sizes, (arguments[0], *sizes))
            arguments.append(self._sizes[key])
        if fallback:
            arguments += [self._get(each, True) for each in fallback.numbers]
        call = self.graph.call_function(pending_region, tuple(arguments), name="fused")
        if fallback:
            self._fallbacks[call] = fallback
        self.regions[call] = region
        return call

    def _twin_of(self, found: Group) -> Node | None:
        """Gives the call just made, if the region can be part of it. That saves time on the
        host."""
        if self._latest is None:
            return None
        call, earlier = self._latest
        is_last = next(iter(reversed(self.graph.nodes))) is call
        a, b = earlier.results[0], found.results[0]
        go_together = self._flow.backward_also_reaches(a, b) and self._flow.backward_also_reaches(
            b, a
        )
        is_free = is_last and a not in found.inputs and go_together
        return call if is_free and self.regions[call].is_twin_of(found.region) else None

    def _join(self, call: Node, found: Group) -> None:
        assert self._latest
        earlier = self._latest[1].inputs
        inputs = [*dict.fromkeys([*earlier, *found.inputs])]
        places = [*map(inputs.index, found.inputs)]
        self.regions[call] = self.regions[call].with_twin(found.region, places)
        added = map(self._input, inputs[len(earlier) :])
        call.args = (*call.args[: len(earlier)], *added, *call.args[len(earlier) :])

    def _output(self, call: Node, result: int) -> Node:
        region = self.regions[call]
        if (key := (call, region.output_for(result))) not in self._outputs:
            with self.graph.inserting_after(call):
                self._outputs[key] = output = self.graph.call_function(operator.getitem, key)
            set_meta(output, region.results[result].fresh())
            output.meta[SOURCES] = [call.args[place] for place in region.sources(result)]
        return self._outputs[key]
