"""How an op reaches its two back ends: NumPy, and a planner of CUDA launches."""

from abc import abstractmethod
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from normcupy._base.dtypes import NUMPY_DTYPES, dtype_name
from normcupy._base.layout import TILE_COLUMNS, Shape, dense_strides
from normcupy._cuda.device import Device
from normcupy._cuda.plan import Fill, Plan
from normcupy._ops.base import Arrays, Op, Specs
from normcupy._ops.numpy_library import NumpyLibrary
from normcupy._ops.quantization.on_host import store_quantized, swizzled
from normcupy._ops.quantization.shapes import block_scale_shape
from normcupy.kernels._builder import Builder
from normcupy.kernels._pieces import plan_within_scratch, usual_scratch_limit
from normcupy.kernels._view import BufferView
from normcupy.kernels.rows import _planner
from normcupy.kernels.rows._call import Call
from normcupy.kernels.rows._quantized import Store, clear_padding, unswizzled

Views = dict[str, BufferView]
# The views that a planner takes, the planner, and how many leading axes may be cut into pieces.
Planning = tuple[Views, Callable[[Builder, Views], None], int]


class BackendOp(Op):
    """Runs a call on NumPy arrays by `decomposed`, and plans it for a GPU by `kernel_call`."""

    @abstractmethod
    def axis_order(self, ndim: int, options: Any) -> Shape:
        """Gives x's axes in the order in which a planner takes them, independent ones first."""

    def row_axes(self, ndim: int, options: Any) -> Shape:
        independent = self.independent_axes(ndim, options)
        return tuple(axis for axis in range(ndim) if axis not in independent)

    def stores(self, present: Container[str], options: Any) -> list[Store]:
        """Gives the quantised results of a call that has these operands."""
        return []

    def kernel_call(self, views: Views, options: Any) -> tuple[Views, Call]:
        """Gives the call as the planner takes it: a formula, and a view for each of its names."""
        raise NotImplementedError(f"{self.name} has no single formula")

    def _cuttable_axes(self, views: Views, call: Call) -> int:
        """Counts the leading axes along which the call may run in pieces."""
        return call.leading

    def run_on_host(self, arrays: Arrays, options: Any) -> None:
        dtypes = {name: dtype_name(array.dtype) for name, array in arrays.items()}
        library = NumpyLibrary(NUMPY_DTYPES[self.arithmetic(dtypes.values(), options)])
        inputs = {name: array for name, array in arrays.items() if name in self.inputs}
        with np.errstate(all="ignore"):
            found = self.decomposed(inputs, dtypes, options, library, arrays)
            self._quantize_on_host(found, arrays, options)
            for name, values in found.items():
                target = arrays[name]
                target[...] = values if values.ndim == target.ndim else values.reshape(target.shape)

    def _quantize_on_host(self, found: dict[str, Any], arrays: Arrays, options: Any) -> None:
        """Takes the results that are quantised out of `found`, and stores them in `arrays`."""
        stores = self.stores(arrays, options)
        # A result may be written over an array of given scales.
        given = {store.given: arrays[store.given].copy() for store in stores if store.given}
        for name, how, given_name, found_name in stores:
            y, values, scales = found.pop(name), arrays[name], arrays.get(found_name)
            row = self.row_axes(y.ndim, options)
            if how.swizzle:
                scales = np.empty(block_scale_shape(values.shape, row[-1], how), np.uint8)
            parts = {"x": y, "y": values, "given": given.get(given_name or ""), "found": scales}
            views = self.arranged({n: a for n, a in parts.items() if a is not None}, options)
            targets = views["y"], views.get("given"), views.get("found")
            store_quantized(views["x"], y.ndim - len(row), how, *targets)
            if how.swizzle and scales is not None:
                arrays[found_name].view(np.uint8)[...] = swizzled(scales, row[-1], options.batch)

    def plan(
        self, specs: Specs, options: Any, device: Device, scratch_limit: float | None = None
    ) -> Plan:
        working = self.with_work(specs)
        fills = self._fills(specs, options, working) if len(working) < len(specs) else ()
        if working.keys().isdisjoint(self.outputs):
            return Plan(fills=fills)
        views = {name: BufferView.of(name, i, spec) for i, (name, spec) in enumerate(specs.items())}
        views, planner, cuttable = self._planning(views, options)
        real = self.arithmetic((spec.dtype for spec in specs.values()), options)
        limit = scratch_limit or usual_scratch_limit(views["x"].size * views["x"].itemsize)
        return plan_within_scratch(
            lambda: Builder(device, len(specs), real, limit), planner, views, cuttable, self.sums
        )._replace(fills=fills)

    def _planning(self, views: Views, options: Any) -> Planning:
        """The planner sees swizzled scales in the shape that they would otherwise have."""
        views, stores, padded = dict(views), self.stores(views, options), []
        for name, how, _, found in stores:
            if how.swizzle:
                flat, axis = views[found], self.row_axes(views["x"].ndim, options)[-1]
                is_dense = flat == flat.restrided(flat.shape, dense_strides(flat.shape))
                if not is_dense or flat.alignment() < TILE_COLUMNS:
                    raise ValueError(
                        "swizzled scales need an array that is contiguous and 4-byte aligned"
                    )
                padded.append((flat, block_scale_shape(views[name].shape, axis, how), axis))
                views[found] = unswizzled(*padded[-1])
        views, call = self.kernel_call(views, options)

        def plan(builder: Builder, piece: Views) -> None:
            for each in padded:
                clear_padding(builder, *each)
            _planner.plan(call._replace(stores=stores), builder, piece)

        return views, plan, 0 if padded else self._cuttable_axes(views, call)

    def _fills(self, specs: Specs, options: Any, working: Specs) -> tuple[Fill, ...]:
        inputs = {name: spec for name, spec in specs.items() if name in self.inputs}
        return tuple(
            Fill(
                list(specs).index(name),
                specs[name].size,
                np.array(result.fill, NUMPY_DTYPES[result.dtype]).tobytes(),
            )
            for name, result in self.results(inputs, options, tuple(specs)).items()
            if name not in working and specs[name].size
        )

    def _aligned(self, arrays: Arrays, options: Any) -> dict[str, Any]:
        """Pads each of a library's arrays to x's rank, with length 1 on the axes that it lacks."""
        ndim, aligned = arrays["x"].ndim, dict(arrays)
        for name, array in arrays.items():
            if array.ndim < ndim:
                present = self.placement(name, array.ndim, ndim, options)
                aligned[name] = array[*(slice(None) if a in present else None for a in range(ndim))]
        return aligned

    def arranged(self, arrays: Arrays, options: Any) -> dict[str, Any]:
        """Gives views in `axis_order`. An axis of x that an operand lacks gets length 1."""
        ndim = arrays["x"].ndim
        order = self.axis_order(ndim, options)
        arranged, is_in_order = dict(arrays), order == tuple(range(ndim))
        for name, array in arrays.items():
            if is_in_order and array.ndim == ndim:
                continue
            present = self.placement(name, array.ndim, ndim, options)
            axes = [*present, *(axis for axis in range(ndim) if axis not in present)]
            padded = array[(..., *[None] * (ndim - array.ndim))]
            arranged[name] = padded.transpose([axes.index(axis) for axis in order])
        return arranged
