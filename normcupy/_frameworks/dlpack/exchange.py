"""Reads arrays' addresses in a launcher, through DLPack's C exchange API."""

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

from normcupy._base.code_builder import CodeBuilder
from normcupy._frameworks.dlpack import abi


@functools.cache
def _describer(kind: Any) -> Any:
    table = abi.capsule_pointer(kind.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    api = abi.ExchangeApi.from_address(table)
    while api.version[0] != abi.MAJOR_VERSION and api.older:
        api = abi.ExchangeApi.from_address(api.older)
    if api.version[0] != abi.MAJOR_VERSION or not api.describe:
        raise ImportError(f"{kind.__name__} lacks DLPack {abi.MAJOR_VERSION}'s C exchange API")
    return api.describe


def _blank_description() -> tuple[Any, memoryview]:
    memory = ctypes.create_string_buffer(ctypes.sizeof(abi.Tensor))
    return ctypes.byref(memory), memoryview(memory).cast("B").cast("Q")


def write_addresses(code: CodeBuilder, kind: type, names: Iterable[str]) -> None:
    """Writes code that sets `<name>_at` to the address of each named array, all of type `kind`.
    The code is also a guard: it returns None for an array that DLPack cannot describe.

    That costs a fraction of what `__dlpack__` does, and does not synchronise streams.
    """
    code.bind("describe", _describer(kind))
    code.bind("pointer", ctypes.c_void_p.from_param)
    data = f"words[{abi.Tensor.data.offset // 8}]"
    byte_offset = f"words[{abi.Tensor.byte_offset.offset // 8}]"
    with code.pooled("description, words", _blank_description):
        for name in names:
            code.add(f"try: describe(pointer(id({name})), description)")
            code.add("except Exception: return None")
            code.add(f"{name}_at = {data} + {byte_offset}")
