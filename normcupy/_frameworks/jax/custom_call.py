"""An op as one XLA custom call, and the handlers that carry it out on XLA's buffers.

Compiled programs are cached across processes, so the call's one attribute describes it in full.
"""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from normcupy._cuda import driver, launch
from normcupy._cuda.device import Device
from normcupy._cuda.plan import Plan
from normcupy._dtypes import ITEMSIZE, NUMPY_DTYPES, dtype_name
from normcupy._frameworks.gpu import BoundedCache
from normcupy._frameworks.jax import export, ffi
from normcupy._layout import Result, Shape, Spec, alignment_of, dense_strides
from normcupy._ops import OPS
from normcupy._ops.base import Names, Op, Specs
from normcupy._ops.stored import damaged

_TARGET = "normcupy"


class Request(NamedTuple):
    """All that is fixed about a call but its arrays' shapes and dtypes."""

    op: Op
    inputs: Names
    options: Any
    wanted: Names

    def results(self, arrays: Sequence[Any]) -> dict[str, Result]:
        specs = {name: dense_spec(array) for name, array in zip(self.inputs, arrays, strict=True)}
        return self.op.results(specs, self.options, self.wanted)

    def text(self, arrays: Sequence[Any]) -> str:
        """The custom call's attribute."""
        operands = ",".join((*self.inputs, *self.results(arrays)))
        return f"{self.op.name} {operands} {self.op.encode(self.options, self.wanted)}"


def in_this_x64_mode(rule: Callable[..., Any]) -> Callable[..., Any]:
    """JAX calls a rule long after the call that it belongs to, in whichever mode then holds."""
    enabled = jax.enable_x64.value

    @functools.wraps(rule)
    def in_mode(*arguments: Any) -> Any:
        with jax.enable_x64(enabled):
            return rule(*arguments)

    return in_mode


def dense_spec(array: Any) -> Spec:
    return Spec(tuple(array.shape), dense_strides(array.shape), dtype_name(array.dtype))


def _scratch_bytes(op: Op, specs: dict[str, Spec], options: Any) -> int:
    """Enough for any GPU here: where the program will run is not known while it is traced."""
    # With no GPU none is needed; with no CuPy, the handler will say what to install.
    with contextlib.suppress(RuntimeError, ImportError):
        devices = {
            driver.device_facts(d.local_hardware_id) for d in jax.local_devices(backend="cuda")
        }
        return max(op.plan(specs, options, device).scratch_bytes for device in devices)
    return 0


def emit(request: Request, *arrays: Any) -> tuple[Any, ...]:
    op, inputs, options, _ = request
    results = request.results(arrays)
    types = [
        jax.ShapeDtypeStruct(r.shape, jax.dtypes.canonicalize_dtype(NUMPY_DTYPES[r.dtype]))
        for r in results.values()
    ]
    if arrays[0].size == 0:  # XLA cannot capture a call that launches nothing
        fills = zip(types, results.values(), strict=True)
        return tuple(jnp.full(kind.shape, result.fill, kind.dtype) for kind, result in fills)
    specs = dict(zip((*inputs, *results), map(dense_spec, (*arrays, *types)), strict=True))
    scratch = export.scratch_for_any_size(_scratch_bytes, op, specs, options)
    if scratch != 0:
        types.append(jax.ShapeDtypeStruct((scratch,), np.uint8))
    text = request.text(arrays)
    return tuple(jax.ffi.ffi_call(_TARGET, types)(*arrays, call=text)[: len(results)])


@functools.lru_cache(1024)
def _parse(text: str) -> tuple[Op, list[str], Any]:
    name, _, rest = text.partition(" ")
    operands, _, options = rest.partition(" ")
    op, names = OPS.get(name), operands.split(",")
    if op is None or names[0] != "x" or names != [slot for slot in op.slots if slot in names]:
        raise damaged(text, "it names no op of this release, or not that op's operands")
    return op, names, op.decode(options)[0]


@functools.lru_cache(1024)
def _check_buffers(text: str, *layouts: tuple[Shape, str]) -> None:
    """A stored call's text may not fit its buffers, which a kernel would then overrun."""
    op, names, options = _parse(text)
    specs = {
        name: Spec(shape, dense_strides(shape), dtype)
        for name, (shape, dtype) in zip(names, layouts, strict=False)
    }
    inputs = {name: spec for name, spec in specs.items() if name in op.inputs}
    results = {name: spec.shape for name, spec in specs.items() if name not in inputs}
    expected = {name: r.shape for name, r in op.results(inputs, options, tuple(results)).items()}
    scratch = [dtype for _, dtype in layouts[len(names) :]]
    if results != expected or len(specs) < len(names) or scratch not in ([], ["uint8"]):
        raise damaged(text, "it does not describe the call's arrays")


def _run_on_host(call: ffi.Call) -> None:
    op, names, options = _parse(call.text)
    _check_buffers(call.text, *((buffer.shape, buffer.dtype) for buffer in call.buffers))
    views = {}
    for name, (address, shape, dtype) in zip(names, call.buffers, strict=False):
        memory = (ctypes.c_char * (math.prod(shape) * ITEMSIZE[dtype])).from_address(address)
        views[name] = np.frombuffer(memoryview(memory), NUMPY_DTYPES[dtype]).reshape(shape)
    op.run_on_host(views, options)


def _plan_within(op: Op, specs: Specs, options: Any, device: Device, scratch: int) -> Plan:
    """A stored program holds the scratch that another device or release may have asked for."""
    for limit in (None, scratch + 1):
        plan = op.plan(specs, options, device, limit)
        if plan.scratch_bytes <= scratch:
            return plan
    raise RuntimeError("this program was traced for another GPU; trace it again here")


_programs = BoundedCache()


def _run_on_gpu(call: ffi.Call) -> None:
    op, names, options = _parse(call.text)
    ordinal = call.ordinal()
    key = (call.text, ordinal, *((b.shape, b.dtype, alignment_of(b.address)) for b in call.buffers))
    program = _programs.get(key)
    if program is None:
        _check_buffers(call.text, *((buffer.shape, buffer.dtype) for buffer in call.buffers))
        specs = {
            name: Spec(shape, dense_strides(shape), dtype, alignment_of(address))
            for name, (address, shape, dtype) in zip(names, call.buffers, strict=False)
        }
        scratch = sum(buffer.shape[0] for buffer in call.buffers[len(names) :])
        plan = _plan_within(op, specs, options, driver.device_facts(ordinal), scratch)
        program = launch.load(plan, len(names) + 1, ordinal, options.dependent_launch)
        _programs.add(key, program)
    addresses = [*(buffer.address for buffer in call.buffers), 0][: len(names) + 1]
    if not program(call.stream(), *addresses):
        raise RuntimeError("XLA's stream has only part of the GPU")


_HANDLERS = {"cpu": ffi.handler(_run_on_host), "CUDA": ffi.handler(_run_on_gpu)}
for _platform, _handler in _HANDLERS.items():
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler), platform=_platform)
