"""Each suite, at tiny sizes on the CPU."""

import json
import math
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import normcupy as nc
from benchmarks import run
from benchmarks.__main__ import KERNEL_SUITES, parse_arguments
from benchmarks.harness import steps
from benchmarks.harness.batch import batches
from benchmarks.harness.steps import is_heavy, split_device_time
from benchmarks.report import names
from benchmarks.report.sections import SECTIONS
from benchmarks.suites import jobs, losses, models, projections
from benchmarks.suites.cases import SUITES, Case
from benchmarks.suites.catalog import MODELS
from benchmarks.suites.first_call import STAGES, slowest_so_far
from benchmarks.suites.kernels import KernelTask
from benchmarks.suites.ops import OPS

pytestmark = pytest.mark.no_gpu
LANGUAGE = {"width": 32, "mlp": 48, "heads": (4, 2), "head_dim": 8, "layers": 2, "vocabulary": 99}
BATCHES = {"rows": 2, "lengths": (7, 5)}
TINY = {
    "finetune_bert": {"num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 32} | BATCHES,
    "pretrain_gpt2": {"n_layer": 2, "n_embd": 24, "vocab_size": 99} | BATCHES,
    "denoise_sd15": {"side": 8, "block_out_channels": (32,) * 4, "layers_per_block": 1},
}


@pytest.mark.parametrize("name", [name for name in OPS if OPS[name].torch])
def test_we_and_the_peers_are_timed_on_the_same_formula(name, our_mask):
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


def test_overlapping_kernels_are_counted_once():
    kernels = [(0, 4e6, "nvjet_tst"), (3e6, 6e6, "one_pass"), (4e6, 5e6, "sum")]
    split = split_device_time(kernels, 1)
    assert (split["heavy_ms"], split["glue_ms"], split["launches"]) == (4, 2, 3)
    assert split["largest_glue"] == [["one_pass", 2, 1]]


def test_a_kernel_named_after_a_heavy_neighbour_is_glue():
    assert is_heavy("sm90_xmma_fprop_implicit_gemm_bf16")
    assert is_heavy("pytorch_flash::flash_bwd_kernel")
    assert not is_heavy("triton_poi_fused__scaled_dot_product_flash_attention_convolution_3")
    assert not is_heavy("cudnn::engines_precompiled::nchwToNhwcKernel")
    assert not is_heavy("convertTensor_kernel")


def test_a_batch_times_its_tasks_and_survives_one_that_fails(turns, on_the_host):
    cases = Case("rms", "4x64"), Case("rms", "no shape"), Case("add_rms", "32x4096")
    (batch,) = batches([KernelTask("ops", case, "normcupy|eager") for case in cases], 1)
    failed, *rows = batch.run(turns, None)
    assert failed["case"] == "rms no shape bfloat16"
    assert [(row["case"][:3], row["pass"], row["variant"]) for row in rows] == [
        (op, name, variant)
        for op, name in (("rms", "fwd"), ("rms", "bwd"), ("add", "fwd"))
        for variant in ("normcupy", "eager")
    ]


@pytest.mark.parametrize(
    "case", [Case("cross_entropy", "6x50"), Case("linear_cross_entropy", "6x16x50")], ids=str
)
def test_a_loss_is_timed_beside_torchs_same_loss(case, turns, on_the_host):
    task = losses.LossTask(case, "normcupy|eager")
    task.prepare()
    arguments = losses.arguments_of(case)
    ours, theirs = (losses.both_passes(each, arguments) for each in task.functions.values())
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() < 2e-2 * b.norm()
    source = {"card": "H100", "version": "0.2.0", "run": "a"}
    text = SECTIONS["losses"]({"rows": [row | source for row in task.measure()]})
    assert text.count("in 2.0 GiB") == 2


def test_both_variants_of_the_projections_compute_the_same_layers():
    task = projections.ProjectionsTask("Llama 1B")
    task.decoder = projections.Decoder(32, 48, 64, 16, 2)
    found = [call().float() for *_, call in task.calls(2, "cpu")]
    for ours, theirs in zip(found[::2], found[1::2], strict=True):
        assert (ours - theirs).norm() < 2e-2 * theirs.norm()


def test_an_ops_first_call_is_that_of_its_slowest_shape():
    rows = [{"suite": "first", "case": "rms"} | dict.fromkeys(STAGES, s) for s in (1, 3, 2)]
    assert [row["fwd_s"] for row in slowest_so_far(rows)] == [1, 3, 3]


@pytest.fixture
def one_kernel_a_step(monkeypatch):
    """The profiler sees 3 ms of matmul and 1 ms of glue in each step."""

    def event(name, start, milliseconds, device="CUDA"):
        return SimpleNamespace(
            name=lambda: name,
            start_ns=lambda: 2**60 + start * 10**6,
            duration_ns=lambda: milliseconds * 10**6,
            device_type=lambda: SimpleNamespace(name=device),
        )

    def profiled(own):
        events = [event("cudaLaunchKernel", 0, 9, "CPU")]
        for start in range(0, 4 * len(own), 4):
            events += [event("nvjet", start, 3), event("rows", start + 3, 1)]
        results = SimpleNamespace(events=lambda: events)
        return SimpleNamespace(profiler=SimpleNamespace(kineto_results=results))

    monkeypatch.setattr(steps, "profiled", profiled)
    monkeypatch.setattr(steps, "MOST_ROUNDS", 1)
    monkeypatch.setattr(jobs, "NEW_TOKENS", 2)
    torch.compiler.reset()


def tiny_job(name, variant, turns, scratch, **changes):
    model, sizes = jobs.JOBS[name], TINY.get(name, LANGUAGE | BATCHES) | changes
    model = model._replace(build=partial(model.build, **sizes))
    (row,) = jobs.WholeJob(name, variant, model, "cpu").run(turns, scratch)
    return row


@pytest.mark.usefixtures("one_kernel_a_step")
@pytest.mark.parametrize("name", jobs.JOBS)
def test_each_job_runs(name, turns, tmp_path):
    row, mode = tiny_job(name, "eager", turns, tmp_path), jobs.JOBS[name].mode
    tokens = 2 if mode == "generating" else 1
    assert (row["gpu_ms"], row["glue_ms"], row["reserved_gib"]) == (4 / tokens, 1 / tokens, 3)
    if mode == "training":  # Random weights know nothing.
        assert row["first_loss"] == pytest.approx(math.log(2 if "bert" in name else 99), rel=0.2)
    assert name in names.MODELS


@pytest.mark.usefixtures("one_kernel_a_step")
@pytest.mark.parametrize("variant", sorted(jobs.VARIANTS.keys() - {"liger", "eager"}))
def test_each_variant_of_a_job_starts_from_eagers_loss(variant, turns, tmp_path, monkeypatch):
    modes, compile = [], torch.compile

    def without_inductor(function, mode=None):
        modes.append(mode)
        return compile(function, backend="eager")

    if "inductor" in variant:
        monkeypatch.setattr(torch, "compile", without_inductor)
    eager, row = (
        tiny_job("lora_llama", each, turns, tmp_path, lengths=[5]) for each in ("eager", variant)
    )
    assert row["first_loss"] == pytest.approx(eager["first_loss"], rel=1e-2)
    assert ("reduce-overhead" in modes) == ("graphs" in variant and "inductor" in variant)
    assert bool(row["report"]) == ("patch" in variant)


@pytest.mark.usefixtures("one_kernel_a_step")
@pytest.mark.parametrize("variant", ["patch", "patch_modules"])
def test_a_patched_model_is_compared_with_the_plain_one(variant, turns, tmp_path):
    model = MODELS["llama_train"]
    model = model._replace(build=partial(model.build, tokens=(2, 5), **LANGUAGE))
    (row,) = models.ModelJob("llama_train", variant, model, "cpu").run(turns, tmp_path)
    assert row["difference"] < 0.02
    assert (row["heavy_ms"], row["glue_ms"], row["launches"]) == (3, 1, 2)


def arguments_of(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, words)])
    return parse_arguments()


def test_the_largest_inputs_get_workers_of_their_own(monkeypatch):
    def suites_of(jobs, *limits, **options):
        return [{"suite": {task.suite for task in job.tasks}} for job in jobs[:1]]

    monkeypatch.setattr(run, "run_in_pool", suites_of)
    rows = run.measurements(arguments_of(monkeypatch, "sweep", "scale", "ops"), 80)
    assert [row["suite"] for row in rows] == [{"sweep", "ops"}, {"scale"}]


def test_a_run_that_is_cut_off_keeps_its_rows_with_their_card(monkeypatch, tmp_path, capsys):
    def cut_off(jobs, *limits):
        for job in jobs:
            figures = {"wall_ms": 2.0, "glue_ms": 1.0, "largest_glue": [["rows", 1.0, 4]]}
            yield job.row("jobs", None) | figures
        if jobs:
            raise KeyboardInterrupt

    card = SimpleNamespace(name="H200", total_memory=2**37)
    monkeypatch.setattr(run, "run_in_pool", cut_off)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    path = tmp_path / "run.json"
    words = "jobs", "--match", "gpt2", "--ours", "--glue", "--json", path
    with pytest.raises(KeyboardInterrupt):
        run.run(arguments_of(monkeypatch, *words))
    rows = json.loads(path.read_text())["rows"]
    assert [(row["variant"], row["card"], row["version"]) for row in rows] == [
        (variant, "H200", nc.__version__) for variant in ("patch_graphs", "patch", "eager")
    ]
    assert "1.000 ms in   4 of rows" in capsys.readouterr().out
