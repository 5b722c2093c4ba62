"""The backends of `torch.compile`.

Dynamo registers an entry point once it has loaded it, and refuses a name twice. So these live apart
from `normcupy.torch`, whose import registers them too.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

_REPLAYING = "reduce-overhead"


def _rewritten(module: Any, for_inductor: bool) -> Callable[..., Any]:
    from normcupy.torch._rewrite import rewrite, run_as_eager

    log = logging.getLogger("normcupy")
    try:
        run, fused, left = rewrite(module, for_inductor)
    except Exception:
        log.warning("normcupy could not rewrite a graph, which runs as it was", exc_info=True)
        return module.forward if for_inductor else run_as_eager(module)
    log.info("Fused: %s. Left: %s.", "; ".join(fused) or "nothing", "; ".join(left) or "nothing")
    return run


@functools.cache
def _store() -> Any:
    """Gives the store that all compiled graphs share, since a model may be cut into many."""
    from normcupy.torch._replay.pools import Store

    return Store()


def _replayed(module: Any) -> Callable[..., Any]:
    from normcupy.torch._replay import cuda
    from normcupy.torch._replay.interface import NotReplayable, interface_of
    from normcupy.torch._replay.replayer import Replayer

    if cuda.is_available():
        try:
            interface = interface_of(module)
        except NotReplayable as reason:
            logging.getLogger("normcupy").info("A graph is not replayed, because %s.", reason)
        else:
            return Replayer(_rewritten(module, for_inductor=False), interface, _store()).__call__
    return _rewritten(module, for_inductor=False)


def normcupy(
    module: Any, example_inputs: Sequence[Any], mode: str | None = None
) -> Callable[..., Any]:
    from normcupy.torch._rewrite.passes.higher_order import higher_order_name

    if mode not in (None, "default", _REPLAYING):
        raise ValueError(f'mode is {mode!r}; backend="normcupy" takes "default" or "{_REPLAYING}"')
    # Only Inductor makes a kernel of flex attention. Anything else holds all the scores at once.
    graphs = (each.graph for each in module.modules() if hasattr(each, "graph"))
    if any(higher_order_name(node) == "flex_attention" for graph in graphs for node in graph.nodes):
        return normcupy_inductor(module, example_inputs, mode)
    return _replayed(module) if mode == _REPLAYING else _rewritten(module, for_inductor=False)


def normcupy_inductor(
    module: Any,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    from normcupy._frameworks.torch.private import graphs

    inductor = graphs.inductor_backend(mode, options)
    _rewritten(module, for_inductor=True)
    return inductor(module, example_inputs)


def register() -> None:
    """Registers the backends for a checkout that is not installed, and so has no entry points."""
    import torch

    from normcupy._frameworks.torch.private import graphs

    for backend in (normcupy, normcupy_inductor):
        if backend.__name__ not in torch.compiler.list_backends():
            graphs.register_backend(backend)
