"""Rewrites a graph from Dynamo, so that what lies between its heavy ops runs on our kernels.

README.md in this folder has the design, a glossary and one worked graph.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from normcupy.torch._rewrite.fusion import policy
from normcupy.torch._rewrite.fusion.schedule import Schedule
from normcupy.torch._rewrite.graph import sizes, verify
from normcupy.torch._rewrite.graph.aliases import why_left
from normcupy.torch._rewrite.graph.calls import copy_node
from normcupy.torch._rewrite.graph.tensors import example, symbols_of
from normcupy.torch._rewrite.ops.layouts import UNGUARDED
from normcupy.torch._rewrite.passes import few_rows, masks, products, spelling
from normcupy.torch._rewrite.passes.caches import join_cache_updates
from normcupy.torch._rewrite.passes.casts import join_casts
from normcupy.torch._rewrite.passes.decoding import shorten_decoding
from normcupy.torch._rewrite.passes.epilogue import fold_gelus
from normcupy.torch._rewrite.passes.group_norm import fuse_group_norms
from normcupy.torch._rewrite.passes.groups import attend_in_groups
from normcupy.torch._rewrite.passes.higher_order import lower_higher_order_ops
from normcupy.torch._rewrite.passes.losses import fuse_losses
from normcupy.torch._rewrite.passes.updates import undo_updates
from normcupy.torch._rewrite.runtime import autograd, warm_up

_EAGER, _INDUCTOR = "eager", "inductor"
# These are the passes in their order, each with what may run the rest of the graph after it.
PASSES: tuple[tuple[Callable[[Graph], None], set[str]], ...] = (
    (spelling.simplify, {_EAGER, _INDUCTOR}),
    (undo_updates, {_EAGER, _INDUCTOR}),
    (spelling.make_operands_float, {_EAGER}),
    (spelling.respell, {_EAGER, _INDUCTOR}),
    (fuse_losses, {_EAGER}),
    (products.respell_linear_layers, {_EAGER, _INDUCTOR}),
    (products.avoid_copies, {_EAGER}),
    (products.split_biases, {_EAGER, _INDUCTOR}),
    (masks.drop_constant_masks, {_EAGER}),
    (masks.drop_constant_masks_for_inductor, {_INDUCTOR}),
    (masks.make_biases_row_major, {_EAGER, _INDUCTOR}),
    (attend_in_groups, {_EAGER}),
    (products.spell_autocast, {_EAGER, _INDUCTOR}),
    (shorten_decoding, {_EAGER, _INDUCTOR}),
    (few_rows.fuse_few_rows, {_EAGER, _INDUCTOR}),
    (fold_gelus, {_EAGER, _INDUCTOR}),
    (fuse_group_norms, {_EAGER, _INDUCTOR}),
    (join_casts, {_EAGER}),
)


class Rewritten(NamedTuple):
    run: Callable[..., Any]
    fused: list[str]  # a description of each region
    left: list[str]  # what was left to torch though it might have been a region, and why


def _copy(graph: Graph) -> Graph:
    copy, nodes = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        nodes[node] = copy_node(copy, node, nodes.__getitem__)
    return copy


def _after_passes(original: Graph, passes: list[Callable[[Graph], None]]) -> Graph:
    """Runs the passes on a copy of the graph. A pass that fails may have left the graph in any
    state, so the others start again."""
    graph = _copy(original)
    verifier = verify.Verifier(graph) if verify.IS_ON else None
    for run in passes:
        try:
            run(graph)
        except Exception:
            if verifier:
                raise
            log = logging.getLogger("normcupy")
            log.warning("normcupy skips its pass %s on one graph", run.__name__, exc_info=True)
            return _after_passes(original, [each for each in passes if each is not run])
        if verifier:
            verifier.check(graph, run.__name__)
    return graph


def _fused(original: Graph, for_inductor: bool) -> Schedule:
    runner_name = _INDUCTOR if for_inductor else _EAGER
    graph = _after_passes(original, [run for run, runners in PASSES if runner_name in runners])
    is_worthwhile = policy.beats_inductor if for_inductor else policy.beats_eager
    schedule = Schedule(graph, is_worthwhile, under_aot_autograd=for_inductor)
    schedule.fused += few_rows.fused_layers(graph)
    runner = autograd.Runner()
    regions = {
        node: autograd.RegionOps(region, runner) for node, region in schedule.regions.items()
    }
    if verify.IS_ON and not for_inductor:  # Under AOTAutograd, a caller sees only one node.
        verify.Verifier(graph).check(schedule.graph, "scheduling")
        shared = (
            [node.args[place] for place in places]
            for node, each in regions.items()
            for places in each.inputs_sharing_gradients()
        )
        verify.check_shared_gradients(schedule.graph, shared)
    schedule.finish({n: autograd.function_of(ops, for_inductor) for n, ops in regions.items()})
    if not for_inductor:
        products.align_odd_layers(schedule.graph)
        join_cache_updates(schedule.graph)
    values = {symbol: sizes.hint(example(node)) for symbol, node in symbols_of(graph).items()}
    warm_up.compile_ahead(regions.values(), values)
    return schedule


def run_as_eager(module: GraphModule) -> Callable[..., Any]:
    """Gives a function that runs the graph as the model's own code would, with nothing fused."""
    lower_higher_order_ops(module, run_as_eager)
    return GraphModule(module, module.graph).forward


def rewrite(module: GraphModule, for_inductor: bool = False) -> Rewritten:
    """Rewrites the module's graph, and says what was fused. If this raises, the module can still be
    given to `run_as_eager`. A dropout stays torch's unless `key_dropouts` has given it a key."""
    if reason := why_left(module.graph):
        run = module.forward if for_inductor else run_as_eager(module)
        return Rewritten(run, [], [f"the whole graph, because of {reason}"])
    fused, left = list[str](), list[str]()

    @functools.cache
    def rewritten_body(body: GraphModule) -> Callable[..., Any]:
        for node in body.graph.find_nodes(op="placeholder"):
            node.meta[UNGUARDED] = True
        inner = rewrite(body)
        fused.extend(inner.fused)
        left.extend(inner.left)
        return inner.run

    if not for_inductor:
        lower_higher_order_ops(module, rewritten_body)
    schedule = _fused(module.graph, for_inductor)
    module.graph = schedule.graph
    run = module.forward if for_inductor else GraphModule(module, schedule.graph).forward
    return Rewritten(run, fused + schedule.fused, left + schedule.left)
