"""Runs ops on torch tensors that have memory of their own, with no regard to autograd."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import torch

from normcupy._base.code_builder import CodeBuilder, listed
from normcupy._base.layout import Result, Spec
from normcupy._frameworks import numpy
from normcupy._frameworks.dlpack import exchange
from normcupy._frameworks.gpu import GpuRunner
from normcupy._frameworks.torch import private, storage
from normcupy._ops.base import Arrays, Op, Specs


def _layout(tensor: torch.Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class Runner(GpuRunner):
    """A runner that needs only torch's public names, and trusts its caller to pass plain
    tensors."""

    address = staticmethod(torch.Tensor.data_ptr)

    def write_guards(self, code: CodeBuilder, arrays: Arrays) -> None:
        for name, tensor in arrays.items():
            code.require(f"type({name}) is {code.bind(f'{name}_type', type(tensor))}")
        # DLPack cannot describe a nested tensor, so none reaches the guards on layouts.
        exchange.write_addresses(code, torch.Tensor, arrays)
        self.write_layout_guards(code, arrays)
        storage.write_storage_guards(code, arrays)

    def write_layout_guards(self, code: CodeBuilder, arrays: Arrays) -> None:
        for name, tensor in arrays.items():
            expected = code.bind(f"{name}_layout", _layout(tensor))
            code.require(f"{code.bind('layout', _layout)}({name}) == {expected}")

    def write_data_pointers(self, code: CodeBuilder, names: Iterable[str]) -> None:
        """Sets each `<name>_at` faster than DLPack does, for tensors that torch itself passes."""
        for name in names:
            code.add(f"{name}_at = {code.bind('address', self.address)}({name})")

    def write_work(
        self,
        code: CodeBuilder,
        op: Op,
        specs: Specs,
        fresh: Mapping[str, Result],
        options: Any,
        device: str,
    ) -> None:
        if device.startswith("cuda"):
            return super().write_work(code, op, specs, fresh, options, device)
        if device != "cpu":
            raise ValueError(f"x is on {device}; use the CPU or a CUDA GPU")

        def fill(*tensors: torch.Tensor) -> None:
            views = {name: storage.view(name, t) for name, t in zip(specs, tensors, strict=True)}
            numpy.fill(op, views, fresh, options)

        for name, result in fresh.items() if self.allocates_results else ():
            allocate = code.bind(f"allocate_{name}", partial(storage.empty, result, device))
            code.add(f"{name} = {allocate}()")
        code.add(f"{code.bind('fill', fill)}{listed(specs)}")

    stream = staticmethod(storage.current_stream)

    def spec(self, name: str, array: Any) -> Spec:
        storage.check_storage(name, array)
        return storage.spec_with_alignment(name, array)

    def device_name(self, array: Any) -> str:
        return str(array.device)

    def allocator(self, result: Result, ordinal: int) -> Callable[[], Any]:
        dtype, device = getattr(torch, result.dtype), torch.device("cuda", ordinal)
        strides = result.spec().strides
        return partial(torch.empty_strided, result.shape, strides, dtype=dtype, device=device)


class QuickRunner(Runner):
    """A faster runner that uses torch's private names. Its launchers take only plain tensors."""

    @cached_property
    def stream(self) -> Callable[[int], int]:  # type: ignore[override]
        return private.stream_getter()  # fetched late, since a build without CUDA lacks it

    def write_layout_guards(self, code: CodeBuilder, arrays: Arrays) -> None:
        matches = code.bind("matches", private.tensor_guards(*arrays.values()))
        code.require(f"{matches}{listed(arrays)}")

    def allocator(self, result: Result, ordinal: int) -> Callable[[], Any]:
        dtype, device = getattr(torch, result.dtype), torch.device("cuda", ordinal)
        return private.allocator(result.shape, result.spec().strides, dtype, device)
