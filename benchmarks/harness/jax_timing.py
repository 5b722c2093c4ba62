"""Device time of JAX programs, by JAX's profiler."""

import statistics
import tempfile
import time
from pathlib import Path

import jax

DISPATCHES, PAUSE_SECONDS = 9, 0.005


def device_microseconds(programs, arguments):
    """For each program, the median time from its first kernel's start to its last one's end."""
    for program in programs.values():
        jax.block_until_ready(program(arguments))
    device_only = jax.profiler.ProfileOptions()
    device_only.python_tracer_level = device_only.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=device_only):
            for program in [*programs.values()] * DISPATCHES:
                jax.block_until_ready(program(arguments))
                time.sleep(PAUSE_SECONDS)
        (path,) = Path(folder).rglob("*.xplane.pb")
        kernels = sorted(
            (event.start_ns, event.start_ns + event.duration_ns)
            for plane in jax.profiler.ProfileData.from_file(str(path)).planes
            for line in plane.lines
            if "GPU" in plane.name and "Stream" in line.name
            for event in line.events
        )
    spans = []
    for start, end in kernels:
        if not spans or start - spans[-1][1] > PAUSE_SECONDS * 1e9:
            spans.append([start, end])
        spans[-1][1] = max(spans[-1][1], end)
    assert len(spans) == DISPATCHES * len(programs), "the pauses did not tell dispatches apart"
    return {
        key: statistics.median(end - start for start, end in spans[i :: len(programs)]) / 1e3
        for i, key in enumerate(programs)
    }
