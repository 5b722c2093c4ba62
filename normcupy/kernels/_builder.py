"""Collects a plan: scratch memory, copies, and launches with their arguments packed."""

import contextlib
import itertools
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from normcupy._base.dtypes import ITEMSIZE, UNSIGNED
from normcupy._base.layout import VECTOR_BYTES, Shape, dense_strides
from normcupy._cuda.device import Device
from normcupy._cuda.plan import Kernel, Launch, Plan
from normcupy.kernels._view import BufferView, Fold, ceil_div, merge_axes, slowest_first

_LARGEST_GRID = 2**31 - 1
_LARGEST_FLOAT32 = (2 - 2**-23) * 2**127
_SCRATCH_ALIGNMENT = 256
_TERMS_SHARE = 0.8  # of the scratch limit, for partial sums
_COPY_THREADS, _COPY_ELEMENTS = 256, 4
_PREAMBLE = '#include "include/adapter_names.cuh"\n'


class Adapter(NamedTuple):
    """A type of include/adapters.cuh, with its arguments after the operand that it wraps."""

    name: str
    arguments: tuple[int | str, ...] = ()
    size: tuple[str, int] | None = None  # a named size, passed at launch; equal names share one
    second: "OperandLayout | None" = None


class OperandLayout(NamedTuple):
    """A view as a kernel takes it: strides along the leading axes, and a step along the row."""

    view: BufferView
    strides: Shape
    step: int = 0
    # The alignment of the row's vectors, in bytes; 0 where the row is read by `step`.
    alignment: int = 0
    adapters: tuple[Adapter, ...] = ()  # the innermost first


class Type(str):
    """A constant that names a C++ type."""


Constants = Mapping[str, int | bool | str]


def _literal(value: int | bool | str) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _declare(name: str, value: int | bool | str) -> str:
    if isinstance(value, Type):
        return f"using {name} = {value};\n"
    return f"constexpr auto {name} = {_literal(value)};\n"


def _fold_words(fold: Fold, itemsize: int) -> list[int]:
    """Packs a fold so that the kernel need not divide. For any column below 2^62, column // period
    is the high word of 4 * column * inverse, shifted (Granlund and Montgomery, 1994)."""
    shift = (fold.period - 1).bit_length()
    return [ceil_div(1 << (62 + shift), fold.period), shift, fold.jump * itemsize]


def _divisor_word(extent: int) -> int:
    """Packs a `Divisor`, which works as a fold does but in 32 bits. An extent of 1 needs none."""
    shift = (extent - 1).bit_length()
    return ceil_div(1 << (31 + shift), extent) | (shift - 1) << 32 if extent > 1 else 0


class _PackedLayout:
    """Builds the `Layout` of include/operand.cuh, one operand at a time."""

    def __init__(self, extents: Shape) -> None:
        self._extents = extents
        self._views: list[list[int]] = []
        self._folds: list[list[int]] = []
        self._sizes: dict[str, int] = {}

    def _add_view(self, operand: OperandLayout) -> list[int | str]:
        view, strides = operand.view, operand.strides or (0,) * len(self._extents)
        self._views.append([view.offset, *(n * view.itemsize for n in (operand.step, *strides))])
        return [view.buffer, len(self._views) - 1]

    def add(self, operand: OperandLayout | None) -> Type:
        if operand is None:
            return Type("Absent")
        view, element = operand.view, operand.view.dtype
        if view.table_rows:
            element = f"Integer<{view.itemsize}, {_literal(element not in UNSIGNED)}>"
        arguments = [element, *self._add_view(operand), operand.alignment]
        arguments += [len(self._folds), len(view.folds)] * bool(view.folds)
        self._folds += [_fold_words(fold, view.itemsize) for fold in view.folds]
        text = f"Operand<{', '.join(map(_literal, arguments))}>"
        for adapter in operand.adapters:
            arguments = [text, *adapter.arguments]
            arguments += self._add_view(adapter.second) if adapter.second else []
            if adapter.size:
                self._sizes.update([adapter.size])
                arguments.append([*self._sizes].index(adapter.size[0]))
            text = f"{adapter.name}<{', '.join(map(_literal, arguments))}>"
        return Type(text)

    def constants(self) -> Constants:
        counts = {"VIEWS": self._views, "RANK": self._extents, "SIZES": self._sizes}
        return {name: len(each) for name, each in {**counts, "ALL_FOLDS": self._folds}.items()}

    def words(self) -> list[int]:
        """Gives the words of the layout that follow the buffers' addresses."""
        folds = itertools.chain(*self._folds or [[0, 0, 0]])
        sizes = [*self._extents, *self._sizes.values(), *map(_divisor_word, self._extents)]
        return [*itertools.chain(*self._views), *sizes, *folds]


class Builder:
    def __init__(self, device: Device, arrays: int, real: str, scratch_limit: float) -> None:
        self.device = device
        self.real = real
        self.scratch_limit = scratch_limit  # in bytes, for planners that have a choice
        # Flushing sigmoid's subnormals saves an instruction, and suits ops that do not magnify
        # them.
        self.flushes_sigmoid = False
        self._scratch_buffer = arrays
        self._scratch_bytes = self._scratch_end = 0
        self._launches: list[Launch] = []
        self._spare_kernels: list[Kernel] = []
        self._copies_out: list[tuple[BufferView, BufferView]] = []
        self._copied: list[str] = []

    def scratch(
        self, name: str, shape: Shape, dtype: str, order: Shape | None = None
    ) -> BufferView:
        offset = ceil_div(self._scratch_end, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._scratch_end = offset + math.prod(shape) * ITEMSIZE[dtype]
        self._scratch_bytes = max(self._scratch_bytes, self._scratch_end)
        strides = dense_strides(shape, order)
        return BufferView(name, self._scratch_buffer, VECTOR_BYTES, dtype, shape, strides, offset)

    def room_for_terms(self, sums: int) -> float:
        """How many partial sums each of `sums` results may keep in scratch."""
        each = sums * ITEMSIZE[self.real]
        return _TERMS_SHARE * self.scratch_limit / each if each else math.inf

    def staged(
        self, view: BufferView, *, is_result: bool, order: Shape | None = None
    ) -> BufferView:
        """Gives a dense stand-in for an operand. An input is copied in now, and a result is copied
        out when the piece ends."""
        stand_in = self.scratch(view.name, view.shape, view.dtype, order)
        self._copied.append(view.name)
        if is_result:
            self._copies_out.append((stand_in, view))
        else:
            self.copy(view, stand_in)
        return stand_in

    def copy(self, source: BufferView | None, target: BufferView) -> None:
        """Plans a copy from `source` to `target`. With no source, it writes zeros."""
        order = slowest_first(target, range(target.ndim))
        views = {"TARGET": target} | ({"SOURCE": source} if source else {})
        extents, strides = merge_axes(
            target.transpose(order).shape, [v.transpose(order).strides for v in views.values()]
        )
        operands = {
            name: OperandLayout(view, each)
            for (name, view), each in zip(views.items(), strides, strict=True)
        }
        self.launch(
            "copy",
            {"ELEMENTS": _COPY_ELEMENTS},
            {"SOURCE": None, **operands},
            extents,
            [target.size],
            blocks=ceil_div(target.size, _COPY_THREADS * _COPY_ELEMENTS),
            threads=_COPY_THREADS,
            summary=f"{'copies' if source else 'clears'} {target.name}",
        )

    def launch(
        self,
        name: str,
        constants: Constants,
        operands: Mapping[str, OperandLayout | None],
        extents: Shape,
        scalars: Sequence[int | float],
        *,
        blocks: int,
        threads: int,
        summary: str,
        cluster: int = 1,
        cooperative: bool = False,
        shared_bytes: int = 0,
        static_bytes: int = 0,
        formula: str = "",
        skeleton: str = "",
    ) -> None:
        """Packs the `Layout` of include/operand.cuh, and then `scalars`, the rest of `Arguments`.

        With no blocks the kernel is only compiled, for the sake of calls with other sizes.
        """
        if blocks > _LARGEST_GRID:
            raise ValueError(
                f"x needs {blocks} blocks, more than a grid holds; call on it in parts"
            )
        packed = _PackedLayout(extents)
        declared: dict[str, int | bool | str] = {k: packed.add(v) for k, v in operands.items()}
        declared |= {
            "Real": Type(self.real),
            "BUFFERS": self._scratch_buffer + 1,
            **packed.constants(),
            "BLOCK": threads,
            "VOLATILE_LOADS": False,
            "SHORT_INDEX": False,
            "FLUSHES_SIGMOID": self.flushes_sigmoid,
            **dict.fromkeys(("PAIR_DISTANCE", "PAIR_SPAN", "PAIR_PERIOD"), 0),
            **constants,
        }
        real_format = "d" if self.real == "float64" else "f4x"
        values = [*packed.words(), *scalars]
        if self.real == "float32":  # struct refuses a float that overflows
            values = [
                v * math.inf if isinstance(v, float) and abs(v) > _LARGEST_FLOAT32 else v
                for v in values
            ]
        layout = "".join(real_format if isinstance(value, float) else "q" for value in values)
        declarations = _PREAMBLE + "".join(_declare(*item) for item in declared.items())
        kernel = Kernel(name, declarations, formula, skeleton)
        if not blocks:
            self._spare_kernels.append(kernel)
            return
        arguments = struct.pack(f"={layout}", *values)
        shape = (blocks, threads, cluster, cooperative, shared_bytes)
        self._launches.append(Launch(kernel, *shape, arguments, summary, static_bytes))

    @contextlib.contextmanager
    def piece(self) -> Iterator[None]:
        """Encloses one piece of a call. At its end, staged results are copied out and its scratch
        is free for the next piece."""
        start = self._scratch_end
        yield
        for stand_in, result in self._copies_out:
            self.copy(stand_in, result)
        self._copies_out.clear()
        self._scratch_end = start

    def finish(self) -> Plan:
        copied = tuple(dict.fromkeys(self._copied))
        return Plan(
            tuple(self._launches), (), self._scratch_bytes, copied, tuple(self._spare_kernels)
        )
