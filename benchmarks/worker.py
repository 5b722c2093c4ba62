"""One process: it prepares jobs beside the others, then measures them alone."""

import traceback

import torch

from benchmarks.kernels import pool_owner, release_memory

SPARE_BYTES = 20 << 30


def autotune_in_turn(gpu):
    """torch.compile picks its kernels by timing them, which it cannot do on a shared device."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    choose = CachingAutotuner.autotune_to_one_config

    def choose_alone(*args, **kwargs):
        with gpu:
            return choose(*args, **kwargs)

    CachingAutotuner.autotune_to_one_config = choose_alone


def work(jobs, taken, gpu, compiled, rows):
    autotune_in_turn(gpu)
    torch._functorch.config.donated_buffer = False  # a backward pass is replayed
    torch.cuda.set_stream(torch.cuda.Stream())  # graphs are not captured on the default stream

    def attempt(job, step):
        try:
            step()
        except Exception:
            print(f"{job} failed:\n{traceback.format_exc(limit=-4)}", flush=True)
            rows.append({"suite": "failed", "job": str(job)})
            return False
        return True

    mine = []
    try:
        while True:
            with taken.get_lock():
                index, taken.value = taken.value, taken.value + 1
            if index >= len(jobs):
                break
            mine += [index] * attempt(jobs[index], jobs[index].prepare)
            torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with gpu:
        release_memory()
        for index in mine:
            job = jobs[index]
            if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > SPARE_BYTES:
                release_memory()
            attempt(
                job,
                lambda job=job, index=index: rows.extend(
                    [{**row, "order": index} for row in job.measure()]
                ),
            )
        pool_owner.cache_clear()
        torch.cuda.empty_cache()
    compiled.wait()  # a process that exits would disturb the one that is measuring
