"""The parts of the benchmark that need no GPU."""

import itertools
import multiprocessing
import re
import time
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from benchmarks import results, run
from benchmarks.__main__ import KERNEL_SUITES
from benchmarks.cases import OPS, SUITES, Case
from benchmarks.models.job import is_heavy, split_device_time
from benchmarks.pool import run_in_pool
from benchmarks.report import names, with_tables
from benchmarks.report.sections import SECTIONS

pytestmark = pytest.mark.no_gpu


@pytest.mark.parametrize("name", [name for name in OPS if OPS[name].torch])
def test_we_and_the_peers_are_timed_on_the_same_formula(name):
    rank = next(len(case.sizes) for suite in SUITES.values() for case in suite if case.op == name)
    case = Case(name, {2: "3x256", 3: "2x48x16", 4: "2x64x3x4"}[rank], "float32")
    torch.manual_seed(0)
    tensors = case.tensors("cpu")
    expected = torch.utils._pytree.tree_leaves(OPS[name].torch(*tensors))
    found = torch.utils._pytree.tree_leaves(OPS[name].ours(*tensors))
    assert names.kernel_name(str(case))
    for a, b in zip(found, expected, strict=True):
        assert (a.float().flatten() - b.float().flatten()).norm() < 1e-3 * b.float().norm()


@pytest.mark.parametrize("name", [case.op for case in SUITES["quantised"]])
def test_a_quantised_floor_moves_the_bytes_that_the_op_does(name):
    case = Case(name, "128x1024")
    moved = case.input_bytes + sum(each.nbytes for each in OPS[name].ours(*case.tensors("cpu")))
    assert OPS[name].units[0] * case.input_bytes == pytest.approx(moved, rel=2e-3)
    assert names.kernel_name(str(case))


def test_the_command_offers_every_suite():
    assert set(KERNEL_SUITES) == set(SUITES)


def test_the_largest_inputs_get_workers_of_their_own(monkeypatch):
    monkeypatch.setattr(run, "run_in_workers", lambda jobs, _: [{job.suite for job in jobs}])
    suites = ["sweep", "scale", "targets"]
    batches = run.measurements(SimpleNamespace(suites=suites, match="", variants="", workers=1))
    assert [next(batches), next(batches)] == [{"sweep", "targets"}, {"scale"}]


def test_new_rows_replace_their_own_and_keep_the_others(tmp_path):
    def row(variant, run):
        return {"suite": "models", "case": "llama", "variant": variant, "run": run}

    path = tmp_path / "rows.json"
    for name, variants in (("a", ["fused"]), ("b", ["eager", "fused"]), ("c", ["fused", "liger"])):
        new = {"runs": {name: {"commit": name}}, "rows": [row(each, name) for each in variants]}
        results.save(results.merged(results.load(path), new), path)
    assert results.load(path) == {
        "runs": {"b": {"commit": "b"}, "c": {"commit": "c"}},
        "rows": [row("fused", "c"), row("eager", "b"), row("liger", "c")],
    }


def test_overlapping_kernels_are_counted_once():
    kernels = [(0, 4000, "nvjet_tst"), (3000, 6000, "one_pass"), (4000, 5000, "sum")]
    split = split_device_time(kernels, 1)
    assert (split["heavy_ms"], split["glue_ms"], split["launches"]) == (4, 2, 3)
    assert split["largest_glue"] == [["one_pass", 2, 1]]


def test_a_kernel_named_after_a_heavy_neighbour_is_glue():
    assert is_heavy("sm90_xmma_fprop_implicit_gemm_bf16")
    assert is_heavy("pytorch_flash::flash_bwd_kernel")
    assert not is_heavy("triton_poi_fused__scaled_dot_product_flash_attention_convolution_3")
    assert not is_heavy("cudnn::engines_precompiled::nchwToNhwcKernel")
    assert not is_heavy("convertTensor_kernel")


def page(rows, *sections):
    run = {"device": "H100", "cores": 16, "commit": "abc", "versions": {"torch": "2"}}
    recorded = {"runs": {"run": run}, "rows": [row | {"run": "run"} for row in rows]}
    spans = "".join(f"<!-- {name} -->\nstale 9.99\n<!-- end -->\n" for name in sections)
    return " ".join(with_tables(spans, recorded).split())


def test_the_report_shows_no_figure_without_a_row():
    assert not re.search(r"\d\.\d", page([], *SECTIONS))


def test_the_report_holds_fused_blocks_to_the_better_of_inductors_two_ways():
    glue = {"inductor": 4.0, "inductor_blocks": 2.0, "fused": 1.8, "fused_inductor": 3.0}
    others = dict.fromkeys(("wall_ms", "heavy_ms", "peak_mb", "first_step_s"), 1.0)
    rows = [
        {"suite": "models", "case": "llama_train", "variant": variant, "glue_ms": ms, **others}
        for variant, ms in glue.items()
    ]
    text = page(rows, *SECTIONS)
    assert "| 0.90 | 0.75 |" in text
    assert "No peer that was measured is ahead." in text
    rows[2]["wall_ms"] = 1.1
    assert "over torch.compile's: Llama, training, 1.10." in page(rows, "losses")


class Sleeper(NamedTuple):
    """It notes when it is running, so that a turn can be seen to be its own."""

    busy_seconds: float
    gigabytes: float = 1

    def run(self, turns, scratch):
        if self.busy_seconds < 0:
            raise ValueError("a negative time")
        start, ticks = turns.clock(), []
        while turns.clock() < start + self.busy_seconds:
            time.sleep(0.01)
            ticks.append(time.time())
        with turns.alone():
            began = time.time()
            time.sleep(0.05)
            return {"suite": "sleep", "ticks": ticks, "turn": (began, time.time())}


def test_no_worker_runs_during_anothers_turn():
    jobs = [Sleeper(1.5), Sleeper(-1), Sleeper(0), Sleeper(0.1), Sleeper(0, gigabytes=9)]
    multiprocessing.set_forkserver_preload(["benchmarks.models.job"])
    rows = list(run_in_pool(jobs, 4, 4))
    (failed,) = (row for row in rows if row["suite"] == "failed")
    assert "a negative time" in failed["error"]
    rows.remove(failed)
    moments = [moment for row in rows for moment in (*row["ticks"], *row["turn"])]
    assert len(rows) == 4
    assert not any(row["turn"][0] < moment < row["turn"][1] for row in rows for moment in moments)


class Tuner(NamedTuple):
    gigabytes: float = 1

    def run(self, turns, scratch):
        with turns.alone():  # so that all go on together
            pass
        start = turns.clock()
        with turns.gpu():
            began = time.time()
            time.sleep(0.4)
            held = began, time.time()
        return {"held": held, "seconds": turns.clock() - start}


def test_workers_tune_one_at_a_time_and_their_wait_is_not_counted():
    multiprocessing.set_forkserver_preload(["benchmarks.models.job"])
    rows = sorted(run_in_pool([Tuner()] * 3, 3, 3), key=lambda row: row["held"])
    assert all(a["held"][1] <= b["held"][0] for a, b in itertools.pairwise(rows))
    assert all(row["seconds"] < row["held"][1] - row["held"][0] + 0.3 for row in rows)
