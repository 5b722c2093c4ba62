"""Holds the allow-list to ATen's schemas, and to what torch does with its own sample inputs."""

import itertools
import operator
import warnings

import pytest
import torch
from torch.fx import Graph
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from normcupy.torch._rewrite.graph.calls import NAMES
from normcupy.torch._rewrite.graph.effects import TORCH_KINDS, Kind, effect_of

pytestmark = pytest.mark.no_gpu


def schemas(name):
    """Those that torch's Python functions can reach, but for the ones with `out`."""
    packet = getattr(torch.ops.aten, name, None)
    found = [getattr(packet, each)._schema for each in packet.overloads()] if packet else []
    dispatched = (s for s in found if torch._C._dispatch_has_kernel(str(s).partition("(")[0]))
    return [s for s in dispatched if not any(a.is_out for a in s.arguments)]


def test_every_name_is_a_function_or_a_method():
    assert not {n for n in TORCH_KINDS if n not in NAMES.values() and not hasattr(torch.Tensor, n)}


def test_the_table_agrees_with_atens_schemas():
    checked = 0
    for name, kind in TORCH_KINDS.items():
        for schema in schemas(name):
            marked = {k: a.alias_info for k, a in enumerate(schema.arguments) if a.alias_info}
            written = {place for place, info in marked.items() if info.is_write}
            assert written == ({0} if kind is Kind.UPDATE else set()), schema
            allowed = {Kind.FRESH: set(), Kind.VIEW: {0}, Kind.UPDATE: {0}}.get(kind, {*marked})
            assert {*marked} <= allowed, schema
            checked += 1
    assert checked > len(TORCH_KINDS)


def effect(target, *args, **kwargs):
    """Gives the tensors that the rewriter thinks this call may alias, and may write."""
    graph, tensors = Graph(), {}

    def as_node(value):
        if not isinstance(value, torch.Tensor):
            return value
        node = graph.placeholder(f"x{len(tensors)}")
        node.meta["example_value"] = tensors[node] = value
        return node

    kind = "call_method" if isinstance(target, str) else "call_function"
    arguments = torch.fx.node.map_aggregate((args, kwargs), as_node)
    found = effect_of(graph.create_node(kind, target, *arguments))
    return found.is_known, *([tensors[n] for n in nodes] for nodes in (found.aliases, found.writes))


def memory(tensors):
    return {each.untyped_storage().data_ptr() for each in tensors if each.numel()}


def tensors_in(value):
    found = (each for each in tree_leaves(value) if isinstance(each, torch.Tensor))
    return [each for each in found if each.layout == torch.strided]


def holds_for(target, args, kwargs):
    """Whether the call is known. If so, it does no more than the table says."""
    given = tensors_in((args, kwargs))
    try:
        is_known, aliases, writes = effect(target, *args, **kwargs)
        if not is_known:
            return False
        before = [each.clone() for each in given]
        function = getattr(torch.Tensor, target) if isinstance(target, str) else target
        results = tensors_in(function(*args, **kwargs))
    except (TypeError, RuntimeError, IndexError):  # A namesake does not take all the samples.
        return False
    assert memory(results) & memory(given) <= memory(aliases), target
    for old, new in zip(before, given, strict=True):
        is_same = old.shape == new.shape and bool(((old == new) | (old != old)).all())
        assert is_same or memory([new]) <= memory(writes), target
    return True


def test_the_table_agrees_with_torchs_samples():
    from torch.testing._internal.common_methods_invocations import op_db

    seen = set()
    for info in (each for each in op_db if torch.float32 in each.supported_dtypes("cpu")):
        name = info.name.rpartition(".")[2]
        if name not in (*TORCH_KINDS, "batch_norm", "embedding"):
            continue
        owners = (torch, F, torch.linalg)
        targets = [f for owner in owners if (f := getattr(owner, name, None)) in NAMES]
        targets = [F.embedding] if name == "embedding" else targets
        targets += [each for each in (name, f"{name}_") if hasattr(torch.Tensor, each)]
        for target in targets:
            with warnings.catch_warnings(action="ignore"):
                for sample in itertools.islice(info.sample_inputs("cpu", torch.float32), 12):
                    args = (sample.input, *sample.args)  # An embedding's have the weight first.
                    if holds_for(target, args[:: -1 if name == "embedding" else 1], sample.kwargs):
                        seen.add(name)
    assert len(seen) > 170 and {"batch_norm", "embedding", "dropout2d"} <= seen


def test_the_table_agrees_with_pythons_operators():
    known = 0
    for function in (each for each in NAMES if each.__module__ == "_operator"):
        for dtype, count in itertools.product((torch.float32, torch.int64), (1, 2)):
            operands = [torch.tensor([[1, 0], [1, 1]], dtype=dtype) + k for k in range(count)]
            if function not in (operator.getitem, operator.setitem):
                known += holds_for(function, operands, {})
    assert known > 40


def test_what_is_not_listed_may_alias_and_write_everything():
    x, y = torch.ones(2, 2), torch.ones(2)
    for call in [
        (torch.batch_norm_update_stats, x, y, y, 0.1),
        (torch.ops.aten.native_batch_norm.default, x, None, None, y, y, True, 0.1, 0.1),
        ("cpu", x),
        (operator.imatmul, x, x),
    ]:
        is_known, aliases, writes = effect(*call)
        assert not is_known and memory(aliases) == memory(writes) == memory(tensors_in(call))
    assert not effect(torch.add, x, x, out=y)[0]
    assert not effect(F.embedding, x.long(), x, max_norm=1.0)[0]
