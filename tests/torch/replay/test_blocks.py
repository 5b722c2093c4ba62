"""Replayed blocks, beside the unpatched model. Nothing but the clock may tell them apart."""

import contextlib
import copy
import gc
import logging
import random
import threading

import pytest
import torch
from patching import Stack, assert_near, gradients, language_model, scrambled
from torch import nn

import normcupy.torch as nct
from normcupy.torch._replay import callers, replayer


def replayed(model, device):
    torch.manual_seed(0)
    plain = copy.deepcopy(scrambled(model).to(device))
    last_norm = "norm" if isinstance(model, Stack) else None  # It would blur the counts.
    return model, plain, nct.patch(model, cuda_graphs=True, exclude=last_norm)


def same(found):
    for ours, theirs in zip(*found, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_near(ours, theirs, 1e-4)


def train(model, x):
    model.zero_grad()
    (y := model(x := x.detach().requires_grad_())).sin().sum().backward()
    return [y, x.grad, *(each.grad for each in model.parameters())]


def warm(model, plain, device, rows=5, steps=3):
    for _ in range(steps):
        x = torch.randn(rows, 16, device=device)
        same([train(each, x) for each in (model, plain)])


def test_results_and_gradients_are_never_overwritten(device, recorder):
    model, plain, report = replayed(Stack(), device)
    inputs = torch.randn(4, 5, 16, device=device)
    held = [[train(each, x) for x in inputs] for each in (model, plain)]
    with torch.no_grad():
        for each, results in zip((model, plain), held, strict=True):
            results += [[each(x)] for x in inputs]
    same([[each for step in results for each in step] for results in held])
    # Each of three layers has a forward, a backward and an inference recording.
    assert (recorder.recordings, recorder.replays) == (9, 27)
    assert report.replayed == {"layers.0", "layers.1", "layers.2"}
    assert "layers.[0-2] (Layer): as a CUDA graph" in repr(report)
    memory = [each.untyped_storage().data_ptr() for results in held[0] for each in results]
    assert len({*memory}) == len(memory)


def test_several_forward_passes_before_one_backward_pass(device, recorder):
    model, plain, _ = replayed(Stack(), device)
    for step, lengths in enumerate([(5,)] * 3 + [(5, 5)] * 3 + [(4, 5, 4)] * 4 + [(5, 5), (5,)]):
        inputs, found, before = (
            [torch.randn(n, 16, device=device) for n in lengths],
            [],
            recorder.replays,
        )
        for each in (model, plain):
            each.zero_grad()
            sum(y.sin().sum() for y in [*map(each, inputs)]).backward()
            found.append([gradients(each)])
        same(found)
        if step in (2, 5, 9):
            assert recorder.replays - before == 6 * len(lengths)


def test_backward_passes_in_any_order_and_twice(device, recorder):
    model, plain, _ = replayed(Stack(), device)
    warm(model, plain, device)
    for _ in range(3):
        inputs, found = torch.randn(3, 5, 16, device=device), []
        for each in (model, plain):
            each.zero_grad()
            first, second = (each(x).sin().sum() for x in inputs[:2])
            first.backward(retain_graph=True)
            second.backward()
            each(inputs[2]).cos().sum().backward()
            (2 * first).backward()
            with pytest.raises(RuntimeError, match="second time"):
                first.backward()
            found.append([gradients(each)])
        same(found)


def _dropped(layer, x, cache):
    return nn.functional.dropout(x, 0.5, layer.training)


@pytest.mark.parametrize("kind", ["second", "batched", "moved"])
def test_a_backward_pass_that_no_recording_serves_repeats_the_masks(device, recorder, kind):
    model = scrambled(Stack(extra=_dropped)).to(device)
    unreplayed = copy.deepcopy(model)
    nct.patch(unreplayed)
    nct.patch(model, cuda_graphs=True)
    x = torch.randn(5, 16, device=device, requires_grad=True)
    masks = [train(model, x)[0] for _ in range(4)]
    assert not torch.equal(masks[2], masks[3])
    found, before = [], recorder.replays
    for each in (model, unreplayed):
        torch.manual_seed(3)
        y = each(x).sin()
        if kind == "second":
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            results = torch.autograd.grad(slope.square().sum(), [x, each.layers[1].up.weight])
        elif kind == "batched":
            seeds = torch.stack([y, y.cos()]).detach()
            results = torch.autograd.grad(y, x, seeds, is_grads_batched=True)
        else:
            old = (weight := each.layers[1].up.weight).data
            weight.data = old.clone()
            if each is model:  # The other has saved a view of the old memory.
                old.fill_(torch.nan)
            results = torch.autograd.grad(y.sum(), x)
        found.append([y, *results, torch.rand(4, device=device)])
    assert recorder.replays > before
    same(found)


def test_a_weight_that_is_updated_between_the_passes_raises(device, recorder):
    model, plain, _ = replayed(Stack(), device)
    warm(model, plain, device)
    y = model(torch.randn(5, 16, device=device, requires_grad=True))
    with torch.no_grad():
        model.layers[1].up.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weight_that_is_not_saved_may_be_updated_between_the_passes(device, recorder):
    model, plain, _ = replayed(Stack(), device)
    for _ in range(3):
        x, found = torch.randn(5, 16, device=device), []
        for each in (model, plain):
            each.zero_grad()
            y = each(x)
            with torch.no_grad():
                each.layers[1].down.bias += 1
            y.sin().sum().backward()
            found.append([y, gradients(each)])
        same(found)
    assert recorder.replays == 12


def test_inference_mode_and_training_take_turns(device, recorder):
    gc.collect()  # The first graph that is alive is then recorded in inference mode.
    model, plain, report = replayed(Stack(), device)
    for _ in range(2):
        with torch.inference_mode():
            for x in torch.randn(3, 5, 16, device=device):
                assert_near(model(x), plain(x), 1e-4)
        warm(model, plain, device)
    assert (recorder.recordings, report.not_replayed) == (9, {})


def _scaled(layer, x, cache):
    return x * layer.gain


def _change(model, name, seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    layer = generator.choice(model.layers)
    weight = layer.up.weight
    if name == "update":
        with torch.no_grad():
            weight += 0.1 * torch.randn_like(weight)
    elif name == "replace":
        layer.up.weight = nn.Parameter(0.2 * torch.randn_like(weight))
    elif name == "move":
        old, weight.data = weight.data, weight.data.clone()
        old.fill_(torch.nan)
    elif name == "number":
        layer.gain = generator.choice([0.5, 1.5, 2.0])
    elif name == "swap":
        model.layers = nn.ModuleList([*model.layers][::-1])
    elif name == "freeze":
        weight.requires_grad_(not weight.requires_grad)
    elif name == "hook":
        return layer.down.register_forward_hook(lambda module, args, y: 2 * y)
    return None


@pytest.mark.parametrize("seed", range(2))
def test_a_random_sequence_of_changes(device, recorder, seed):
    model = Stack(extra=_scaled)
    for layer in model.layers:
        layer.gain = 1.5
    model, plain, _ = replayed(model, device)
    generator, held = random.Random(seed), ([], [])
    changes = ["update", "replace", "move", "number", "swap", "freeze", "hook"]
    for step, name in enumerate(generator.sample(changes * 3, 21)):
        hooks = [_change(each, name, step) for each in (model, plain)]
        for _ in range(3):
            mode = generator.choice(
                ["train", "accumulate", "pair", "infer", "unused", "checkpoint"]
            )
            x = torch.randn(generator.choice([4, 6]), 16, device=device, requires_grad=True)
            for each, results in zip((model, plain), held, strict=True):
                each.checkpointing = False if mode == "checkpoint" else None
                if mode != "accumulate":
                    each.zero_grad()
                with torch.set_grad_enabled(mode != "infer"):
                    y = each(x) * (each(x.flip(0)) if mode == "pair" else 1)
                results.append(y if mode == "unused" and step % 8 == 0 else y.detach())
                if mode not in ("infer", "unused"):
                    y.sin().sum().backward()
                    results.append(gradients(each))
        for hook in filter(None, hooks):
            hook.remove()
    same(held)
    assert recorder.replays > 60


def test_autocast_sees_each_update_of_the_weights(device, recorder):
    model, plain, _ = replayed(Stack(), device)
    for step in range(5):
        x = torch.randn(5, 16, device=device)
        for each in (model, plain):
            _change(each, "update", step)
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=step != 3):
            assert_near(model(x), plain(x), 1e-4 if step == 3 else 3e-2)
    assert recorder.replays == 9


def _counting(layer, x, cache):
    layer.total.add_(x.mean())
    cache[layer.layer_idx % 1].mul_(0.5)
    return x + layer.total + cache[0] + cache[1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_updates_in_place_reach_buffers_and_arguments(device, recorder, mode):
    model = Stack(extra=_counting)
    for layer in model.layers:
        layer.register_buffer("total", torch.zeros(16))
    model, plain, report = replayed(model, device)
    for step in range(5):
        x, found = torch.randn(5, 16, device=device), []
        for each in (model, plain):
            given = x[0].clone()
            with mode():
                y = each(x, (given, given[:] if step == 4 else x[1]))
            found.append([y, given, *each.buffers()])
        same(found)
    assert recorder.replays == 9
    assert "shares its memory" in report.not_replayed["layers.0"]


def test_inputs_and_results_keep_their_strides(device, recorder):
    @torch.compile(backend="normcupy", mode="reduce-overhead")
    def compiled(x, mask):
        return function(x, mask)

    def function(x, mask):
        for _ in range(4):
            x = (x @ x.T @ x).tanh() + mask
        return x.T, (x @ x.T)[:, :1].expand(4, 3), x.shape[0]

    for _ in range(3):
        x, mask = (
            torch.randn(4, 12, device=device)[:, ::2],
            torch.randn(6, device=device).expand(4, 6),
        )
        (*ours, size), (*theirs, _) = compiled(x, mask), function(x, mask)
        same([ours, theirs])
        assert [each.stride() for each in ours] == [each.stride() for each in theirs]
    assert (size, recorder.replays) == (4, 2)


def test_the_backend_refuses_an_unknown_mode():
    with pytest.raises(Exception, match='takes "default" or "reduce-overhead"'):
        torch.compile(torch.sin, backend="normcupy", mode="max-autotune")(torch.ones(2))


calls = []


@torch.library.custom_op("replay_test::noted", mutates_args=())
def _noted(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return x * len(calls)


_noted.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda layer, x, cache: _noted(x), "more than launch kernels"),
        (lambda layer, x, cache: x * torch.rand((), dtype=torch.float64), "on the host"),
        (lambda layer, x, cache: x * x.sum().item(), "the host waits"),
    ],
)
def test_work_on_the_host_is_never_frozen(device, recorder, extra, reason):
    model, plain, report = replayed(Stack(1, extra), device)
    for step in range(3):
        x, found = torch.randn(5, 16, device=device), []
        for each in (model, plain):
            calls[:] = [None] * step
            torch.manual_seed(step)
            with torch.no_grad():
                found.append([each(x)])
        same(found)
    assert recorder.recordings == 0
    assert reason in repr(report)


def test_keys_that_a_training_step_returns_keep_their_gradient(device, recorder):
    model, plain, report = replayed(language_model("llama"), device)
    tokens = torch.arange(3, 17, device=device).reshape(2, 7)
    for _ in range(3):
        outputs = [each(tokens, labels=tokens, use_cache=True) for each in (model, plain)]
        same(
            [
                torch.autograd.grad(each.loss, each.past_key_values.layers[0].values)
                for each in outputs
            ]
        )
    assert "use_cache=False" in report.not_replayed["model.layers.0"]


def test_a_forward_pass_that_fills_a_new_cache(device, recorder):
    model, plain, report = replayed(language_model("llama"), device)
    for tokens in torch.randint(3, 64, (3, 2, 7), device=device):
        with torch.no_grad():
            outputs = [each(tokens, use_cache=True) for each in (model, plain)]
        same([[each.logits, each.past_key_values.layers[1].keys] for each in outputs])
    assert report.replayed >= {"model.layers.0", "model.layers.1"}, report


def test_lengths_that_never_repeat_record_nothing(device, recorder):
    model, plain, report = replayed(Stack(), device)
    for rows in range(4, 9):
        warm(model, plain, device, rows, steps=1)
    assert recorder.recordings == 0
    assert "pad_to_multiple_of" in report.not_replayed["layers.0"]


def test_the_number_of_graphs_is_bounded(device, recorder, monkeypatch):
    monkeypatch.setattr(replayer, "_MOST_SHAPES", 3)
    model, plain, _ = replayed(Stack(), device)
    for rows in range(12, 3, -1):
        warm(model, plain, device, rows, steps=2)
    # The first length has a graph of its own, whose sizes are fixed.
    assert len(recorder.alive) == (1 + 3) * 3 * 2


def test_forward_passes_that_wait_have_few_graphs(device, recorder, monkeypatch):
    monkeypatch.setattr(replayer, "_MOST_PER_CALL", 3)
    model, plain, report = replayed(Stack(1), device)
    inputs = torch.randn(8, 5, 16, device=device)
    for each in (model, plain):
        sum(y.sin().sum() for y in [*map(each, inputs)]).backward()
    assert_near(gradients(model), gradients(plain), 1e-4)
    assert recorder.recordings == 2 * 3
    assert "waiting" in report.not_replayed["layers.0"]


def test_a_step_that_is_too_large_leaves_the_others_recorded(device, recorder, monkeypatch):
    monkeypatch.setattr(replayer, "_BYTES_PER_CALL", 1000)
    model, plain, report = replayed(Stack(1), device)
    for rows in (4, *(5, 400) * 5):
        warm(model, plain, device, rows, steps=1)
    assert "so large" in report.not_replayed["layers.0"]
    assert (recorder.recordings, recorder.replays) == (2, 8)


def test_lengths_share_their_memory(device, recorder):
    def held():
        gc.collect()
        if device == "cpu":
            return sum(each.size for each in recorder.pools)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    model, plain, _ = replayed(Stack(), device)
    rows, start = 120 if device == "cpu" else 60_000, held()
    for each in (rows - 9, rows - 8):
        warm(model, plain, device, each)
    first = held() - start
    for each in range(rows - 7, rows):
        warm(model, plain, device, each)
    warm(model, plain, device, rows - 8)
    assert recorder.replays > 100
    assert held() - start < 1.5 * first


@pytest.mark.parametrize("how", ["unpatch", "drop"])
def test_the_graphs_are_freed(device, recorder, how):
    model, plain, _ = replayed(Stack(), device)
    warm(model, plain, device)
    assert len(recorder.alive) == 6
    nct.unpatch(model) if how == "unpatch" else (model := None)
    gc.collect()
    assert not recorder.alive


@pytest.mark.parametrize("error", [RuntimeError("it broke"), torch.OutOfMemoryError("no room")])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_failed_recording_warns_once_and_falls_back(device, recorder, caplog, error, where):
    model, plain, report = replayed(Stack(), device)
    warm(model, plain, device, steps=1)
    x = torch.randn(5, 16, device=device)
    with caplog.at_level(logging.WARNING, "normcupy"):
        recorder.error = error if where == "forward" else None
        y = model(x)
        recorder.error = error if where == "backward" else None
        model.zero_grad()
        y.sin().sum().backward()
        same([[y, gradients(model)], [train(plain, x)[0], gradients(plain)]])
        warm(model, plain, device)
    assert sum("without a CUDA graph" in each.message for each in caplog.records) == 1
    assert {*report.not_replayed} >= {"layers.0", "layers.1", "layers.2"}


@pytest.mark.gpu
def test_a_capture_that_cuda_rejects_leaves_the_stream_and_the_generator_usable(monkeypatch):
    model, plain, report = replayed(Stack(), "cuda")
    check = "normcupy.torch._replay.training.require_own_memory"
    with monkeypatch.context() as patched:
        patched.setattr(check, lambda *_: torch.ones(1, device="cuda").item())
        warm(model, plain, "cuda")
    assert "recording it raised" in report.not_replayed["layers.0"]
    report = nct.patch(model, cuda_graphs=True)
    warm(model, plain, "cuda")
    assert report.replayed >= {"layers.0", "layers.1", "layers.2"}


def test_threads_and_streams_get_their_own_results(device, recorder, monkeypatch):
    model, plain, _ = replayed(Stack(), device)
    inputs, found = torch.randn(4, 20, 5, 16, device=device), {}

    def serve(index):
        stream = contextlib.nullcontext()
        if device == "cuda" and index % 2:
            stream = torch.cuda.stream(torch.cuda.Stream())
        with torch.no_grad(), stream:
            found[index] = torch.stack([model(x) for x in inputs[index]]).cpu()

    monkeypatch.setattr(callers, "_QUIET_SECONDS", 0)
    serve(0)
    threads = [threading.Thread(target=serve, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    same([[found[index] for index in range(4)], [*plain(inputs).cpu()]])
    assert recorder.replays > 250


def test_without_a_gpu_the_flag_does_nothing():
    model, plain, report = replayed(Stack(), "cpu")
    warm(model, plain, "cpu")
    assert len(report.replaced) == 3
    assert not report.replayed
    with pytest.raises(TypeError, match="cuda_graphs is a str"):
        nct.patch(model, cuda_graphs="yes")
