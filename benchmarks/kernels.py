"""Device time a call on torch tensors, beside the floor and the peers."""

import functools
import importlib.util
import statistics
import time

import torch

from benchmarks.cases import OPS, targets

REPLAYS = 9


def calls_for(bytes_moved):
    """Each call has its own inputs and results, so that large cases never sit in L2."""
    return 2 if bytes_moved > 2e9 else max(6, min(64, int(2e9 // bytes_moved)))


@functools.cache
def pool_owner():
    """Keeps one memory pool alive for all the graphs."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()
    return graph


def release_memory():
    """The driver clears freed memory in the background, which slows kernels by a sixth."""
    pool_owner.cache_clear()
    torch.cuda.empty_cache()
    time.sleep(0.4)


def microseconds(calls):
    """The median over replays of one CUDA graph of all the calls."""
    graph = torch.cuda.CUDAGraph()
    calls[0]()
    graph.capture_begin(pool_owner().pool())
    try:
        results = [call() for call in calls]
    finally:
        graph.capture_end()
    graph.replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    del results
    return (
        1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / len(calls)
    )


def floor(bytes_moved):
    """An elementwise pass that moves as many bytes."""
    size = int(bytes_moved) // 4
    inputs = [
        torch.randn(size, device="cuda", dtype=torch.bfloat16)
        for _ in range(calls_for(bytes_moved))
    ]
    return microseconds([x.neg for x in inputs])


class KernelJob:
    def __init__(self, suite, case, peers):
        self.suite, self.case, self.peers = suite, case, peers

    def __str__(self):
        return " ".join(self.case)

    def _call(self, name, backward):
        """A function that makes one call, on inputs of its own."""
        op, function = OPS[self.case.op], self.functions[name]
        tensors = self.case.tensors()
        if name == "liger" and "glu" in self.case.op:  # it takes two dense arrays: its best case
            tensors = [half.contiguous() for half in tensors[0].chunk(2, -1)]
        if not backward:
            return lambda: function(*tensors)
        results = function(*(tensor.requires_grad_() for tensor in tensors))
        results = results if isinstance(results, tuple) else (results,)
        cotangents = [torch.randn_like(result) for result in results]
        if "nhwc" in self.case.op:
            cotangents = [op.layout(cotangent) for cotangent in cotangents]
        return lambda: torch.autograd.grad(results, tensors, cotangents, retain_graph=True)

    # One formula is compiled for many shapes. Models keep the limit that users have.
    @torch._dynamo.config.patch(recompile_limit=64)
    def prepare(self):
        op = OPS[self.case.op]
        self.passes = {
            name: units * self.case.input_bytes
            for name, units in zip(("fwd", "bwd"), op.units, strict=True)
            if units and (self.suite != "targets" or (self.case, name) in targets())
        }
        self.functions = {"normcupy": op.ours}
        if self.peers and self.suite != "scale":
            self.functions |= {"eager": op.torch, "compile": torch.compile(op.torch, dynamic=False)}
            if op.liger and importlib.util.find_spec("liger_kernel"):
                self.functions["liger"] = op.liger
        for name in list(self.functions):
            try:
                for each in self.passes:
                    self._call(name, each == "bwd")()
            except Exception as error:
                if name == "normcupy":
                    raise
                print(f"{name} cannot run {self}: {str(error)[:100]!r}")
                del self.functions[name]

    def measure(self):
        for name, bytes_moved in self.passes.items():
            row = {
                "suite": self.suite,
                **self.case._asdict(),
                "pass": name,
                "floor_us": floor(bytes_moved),
            }
            if self.suite == "scale":
                release_memory()
            for function in self.functions:
                calls = [self._call(function, name == "bwd") for _ in range(calls_for(bytes_moved))]
                row[function] = microseconds(calls) / row["floor_us"]
                del calls
            if self.suite == "targets":
                published = targets()[self.case, name]
                row |= {key: float(published[key]) for key in ("best_peer", "target")}
                row["best_peer_name"] = published["best_peer_name"]
            yield row
