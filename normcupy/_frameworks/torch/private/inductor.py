"""The private names of Inductor's that our lowering uses."""

from torch._inductor import config
from torch._inductor.ir import ExternKernel, MutationOutput, NoneLayout, as_storage_and_layout
from torch._inductor.lowering import empty_strided, lowerings, make_fallback
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

__all__ = [
    "ExternKernel",
    "MutationOutput",
    "NoneLayout",
    "V",
    "as_storage_and_layout",
    "config",
    "convert_shape_to_inductor",
    "empty_strided",
    "lowerings",
    "make_fallback",
]
