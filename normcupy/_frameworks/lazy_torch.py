"""Imports torch on demand, and gives `is_dynamo_compiling` as an attribute fetched on first use.

Every call on a tensor needs that function, and the other ways to get it lazily fail: Dynamo cannot
trace a look-up in sys.modules, it recompiles when a global changes, and an import statement in each
call is slower.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def import_torch() -> Any:
    import torch

    # Tensors cross by DLPack's C exchange API, which builds from before 2.10's release may lack.
    release = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if release < (2, 10) or not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        raise ImportError(
            f"torch is {torch.__version__}; normcupy needs a release of 2.10 or later: "
            "run `pip install --upgrade torch`"
        )
    return torch


@functools.cache
def clamp_passes_at_bound() -> bool:
    """Whether `clamp` gives x its whole gradient at a bound. It asks torch, whose rule changed in
    2.14, on a new thread, where none of the caller's modes and hooks are in force."""

    def probe() -> bool:
        torch = import_torch()
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0])

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(probe).result()


def __getattr__(name: str) -> Any:
    if name != "is_dynamo_compiling":
        raise AttributeError(name)
    return globals().setdefault(name, import_torch().compiler.is_dynamo_compiling)
