"""The one part of torch that every call on a tensor needs, fetched on first use.

Dynamo cannot be shown sys.modules, it would recompile if a global changed, and an import statement
in each call would cost more than this look-up.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "is_dynamo_compiling":
        raise AttributeError(name)
    import torch

    return globals().setdefault(name, torch.compiler.is_dynamo_compiling)
