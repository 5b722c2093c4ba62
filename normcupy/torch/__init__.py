"""torch modules, and `patch` for the models that you already have.

Importing this registers the `normcupy::` operators, which loading an exported program needs, and
the `torch.compile` backends "normcupy" and "normcupy_inductor".
"""

from normcupy import _dynamo_backends
from normcupy._frameworks.torch import library as _library  # noqa: F401
from normcupy._linear_loss import torch as _linear_loss  # noqa: F401
from normcupy.torch._modules import GeGLU, GroupNorm, LayerNorm, RMSNorm, SwiGLU
from normcupy.torch._patch import patch, unpatch
from normcupy.torch._patch.report import PatchReport

__all__ = [
    "GeGLU",
    "GroupNorm",
    "LayerNorm",
    "PatchReport",
    "RMSNorm",
    "SwiGLU",
    "patch",
    "unpatch",
]

_dynamo_backends.register()

# A pickle names a class by its module, and only this name is promised to stay.
for _class in (GeGLU, GroupNorm, LayerNorm, PatchReport, RMSNorm, SwiGLU):
    _class.__module__ = __name__
