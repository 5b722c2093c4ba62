"""What becomes one kernel, and what is left as it was."""

import re
from functools import partial

import pytest
import torch
import torch_programs as idioms
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torch_programs import Backend, assert_close, check, check_both_kernels, noise, with_gradients

import normcupy.torch  # noqa: F401 - registers the backends
from normcupy.torch import _rewrite


def rms(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def add_and_norm(x, residual, weight):
    total = residual + x
    return rms(total, weight).sin() + total


def gated_residual(x, residual, emb):
    gate, scale, shift = emb[:, None].chunk(3, -1)
    total = residual + gate * x
    return (F.layer_norm(total, total.shape[-1:]) * (1 + scale) + shift).sin() + total


def head_norm_and_rope(q, weight, cos, sin):
    q = rms(q.view(*q.shape[:2], -1, 16), weight).transpose(1, 2)
    return idioms.rotate_half(q, cos, sin)


def norm_across_heads_and_rope(q, weight, table):
    return idioms.assigned(F.rms_norm(q, (48,), weight, 1e-6).unflatten(2, (3, -1)), table)


def joint_rope(text, image, weight, cos, sin):
    return idioms.interleaved(torch.cat([rms(text, weight), rms(image, weight)], 1), cos, sin)


def causal_block(x, gamma):
    return F.pad(F.silu(F.normalize(x, dim=1) * 4 * gamma), (1, 1, 1, 1, 2, 0))


def three_readers(x, weight, q, k, v):
    y = rms(x, weight)
    return y @ q, y @ k, y @ v


ROWS = (2, 5, 48)
ONE_REGION = {
    "add and norm": (add_and_norm, [ROWS, ROWS, (48,)]),
    "gated residual": (gated_residual, [ROWS, ROWS, (2, 144)]),
    "packed GLU": (lambda x: idioms.glu(x, -1), [ROWS]),
    "rotate_half": (head_norm_and_rope, [ROWS, (16,), (5, 16), (5, 16)]),
    "strided assignment": (norm_across_heads_and_rope, [ROWS, (48,), (5, 1, 16)]),
    "complex": (lambda x, w, t: idioms.complex_rope(rms(x, w), t), [ROWS, (48,), (5, 48)]),
    "two streams": (joint_rope, [(2, 3, 2, 16), (2, 4, 2, 16), (16,), (7, 1, 16), (7, 1, 16)]),
    "padding": (causal_block, [(1, 16, 2, 3, 4), (16, 1, 1, 1)]),
    "activation and cat": (lambda a, b: torch.cat([a, F.gelu(b)], 2), [ROWS, (2, 5, 64)]),
    "three readers": (three_readers, [ROWS, (48,), (48, 8), (48, 8), (48, 8)]),
    "in place": (lambda x, y: F.relu((x * y).add_(x), inplace=True), [ROWS, ROWS]),
}


@pytest.mark.parametrize("case", ONE_REGION)
def test_is_one_region(case, device):
    assert len(check(*ONE_REGION[case], device).fused) == 1


@pytest.mark.no_gpu
@pytest.mark.parametrize("case", ONE_REGION)
def test_the_kernels_are_right(case, emulated):
    check_both_kernels(emulated, *ONE_REGION[case])


@pytest.mark.parametrize("case", ["add and norm", "rotate_half", "two streams", "three readers"])
def test_under_inductor(case, device, caplog):
    with caplog.at_level("INFO", "normcupy"):
        check(
            *ONE_REGION[case], device, backend="normcupy_inductor", options={"pad_outputs": False}
        )
    assert "RMSNorm" in caplog.text


def test_a_fault_in_rewriting_leaves_the_graph_as_it_was(monkeypatch, caplog):
    monkeypatch.setattr(_rewrite.warm_up, "compile_ahead", lambda *_: 1 / 0)
    check(*ONE_REGION["add and norm"], backend="normcupy")
    assert "ZeroDivisionError" in caplog.text


def test_a_convolutions_bias_and_upsampling_join_the_sum(device):
    def block(x, kernel, bias):
        return F.interpolate(x + F.conv2d(x, kernel, bias), scale_factor=2.0)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        backend = check(block, [(2, 8, 3, 4), (8, 8, 1, 1), (8,)], device, learned=False)
    assert backend.fused == ["add + interpolate"]


def test_an_image_that_leaves_the_graph_has_the_models_strides(device):
    def block(x, kernel, weight):
        y = F.silu(F.group_norm(x, 2, weight))
        return y, F.conv2d(y * 2 + 1, kernel), y.flatten(2), (y + x).transpose(1, 2)

    x, kernel, weight = noise([(2, 8, 3, 4), (8, 8, 1, 1), (8,)], device, learned=False)
    given = x.contiguous(memory_format=torch.channels_last), kernel, weight
    found = torch.compile(block, backend=Backend())(*given)
    assert [each.stride() for each in found] == [each.stride() for each in block(*given)]


def test_new_sizes_share_one_graph(device):
    backend = Backend()
    for batch, text, image in [(2, 3, 4), (3, 18, 21), (4, 19, 30), (2, 40, 17)]:
        length = (text + image, 1, 16)
        shapes = [(batch, text, 2, 16), (batch, image, 2, 16), (16,), length, length]
        check(joint_rope, shapes, device, backend=backend)
    assert (backend.graphs, len(backend.fused)) == (2, 2)


@pytest.mark.parametrize("part", [slice(None, 8), slice(8, None), slice(None, None, 2)], ids=str)
@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_sum_over_a_narrower_tensor_than_it_scales(part, is_sliced, device):
    def scaled(x, other):
        terms = other[..., :8] if is_sliced else other
        return (x * terms.square().mean(-1, keepdim=True))[..., part].tanh()

    check(scaled, [(3, 16), (3, 24 if is_sliced else 8)], device)


@pytest.mark.parametrize("learned", [False, True])
def test_a_symbolic_index_into_an_axis_of_two(learned, device):
    def rotate(x, table, side):
        a, b = x.chunk(2, -1)
        return torch.cat([a * table[side] - b, b * table[side] + a], -1)

    compiled, shapes = torch.compile(rotate, backend=Backend()), [(3, 8), (2, 3, 4)]
    for side in (1, 0, 1):
        found = with_gradients(partial(compiled, side=side), noise(shapes, device, learned=learned))
        exact = noise(shapes, "cpu", torch.float64, learned)
        for ours, right in zip(
            found, with_gradients(partial(rotate, side=side), exact), strict=True
        ):
            assert_close(ours, right, 2e-5)


def test_a_symbolic_eps_is_guarded():
    def norm(x, eps):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)

    (x,) = noise([ROWS], learned=False)
    compiled = torch.compile(norm, backend=Backend(), dynamic=True)
    for eps in (1e-6, 1e-4, 1e-3, 0.5, 2.0):
        assert_close(compiled(x * 0.01, eps), norm(x.double() * 0.01, eps), 1e-5)


def test_a_cast_that_rounds_is_kept(device):
    def remainder(x):
        return (x * 3 - (x * 3).bfloat16().float()).bfloat16()

    x = (torch.arange(256.0, device=device) + 256).view(4, 64)
    backend = Backend()
    assert torch.equal(torch.compile(remainder, backend=backend)(x), remainder(x))
    assert backend.fused


def test_inputs_that_share_memory_only_in_a_later_call():
    def update(a, b):
        y = F.silu(b) * 2
        a.zero_()
        return y + 1

    compiled, (x, y) = torch.compile(update, backend=Backend()), noise([ROWS] * 2, learned=False)
    compiled(y, x)
    expected = F.silu(x.double()) * 2 + 1
    assert_close(compiled(x[:], x[:]), expected, 1e-5)


def test_group_norms_terms_may_be_updated_later(device):
    def block(x, shift):
        h = x * 2
        y = F.group_norm(h + shift[:, None], 2)
        h[0] = 0
        return y + h

    check(block, [(2, 4, 6), (4,)], device)


def test_a_gradient_that_arrives_through_idle_dropout():
    def block(x, weight):
        h = x.detach() * 2
        same = F.dropout(h, 0.5, training=False)
        h[0] = weight
        return same.tanh() * 3 + x

    check(block, [(2, 8), (8,)])


def test_what_is_left_is_reported():
    def block(x, weight):
        h = x.sin()
        y = rms(h, weight)
        h[0] += 1
        return F.dropout(y + h, 0.5, inplace=True) + F.dropout(y, 1.0)

    backend = Backend()
    torch.compile(block, backend=backend)(*noise([ROWS, (48,)], learned=False))
    assert any(re.match(r"dropout at test_regions.py:\d+: it draws", each) for each in backend.left)
    assert any("updated in place" in reason for reason in backend.left)


def test_an_unused_result_gives_its_parameters_no_gradient():
    x, residual, weight = noise([ROWS, ROWS, (48,)])
    both = torch.compile(lambda x, r, w: (rms(x + r, w), x + r), backend=Backend())
    both(x, residual, weight)[1].sum().backward()
    assert weight.grad is None
    assert torch.equal(x.grad, torch.ones(ROWS)) and x.grad is not residual.grad


@pytest.mark.parametrize("case", ["gated residual", "two streams", "padding", "packed GLU"])
def test_second_derivatives(case, device):
    function, shapes = ONE_REGION[case]

    def penalty_gradients(function, given):
        results = function(*given)
        loss = sum(y.sin().sum() for y in (results if isinstance(results, tuple) else [results]))
        first = torch.autograd.grad(loss, given, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), given)

    compiled = torch.compile(function, backend=Backend())
    found = penalty_gradients(compiled, noise(shapes, device, torch.float64))
    expected = penalty_gradients(function, noise(shapes, "cpu", torch.float64))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-10)


@pytest.mark.parametrize("case", ["rotate_half", "padding", "three readers"])
def test_under_a_dispatch_mode(case):
    def counted(module, inputs):
        run = Backend()(module, inputs)

        def seen(*inputs):
            with FlopCounterMode(display=False):
                return run(*inputs)

        return seen

    check(*ONE_REGION[case], backend=counted)


def test_decoding_repeats_no_cache(device):
    def attend(q, keys, values, mask, weight):
        k, v = (t[:, :, None].expand(2, 2, 3, 7, 16).reshape(2, 6, 7, 16) for t in (keys, values))
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask > -1)
        return F.linear(y.transpose(1, 2).contiguous().reshape(2, 1, -1), weight)

    def rewritten(module, inputs):
        run = Backend()(module, inputs)
        assert "expand" not in module.code and "transpose" not in module.code
        return run

    shapes = [(2, 6, 1, 16), (2, 2, 7, 16), (2, 2, 7, 16), (2, 1, 1, 7), (8, 96)]
    check(attend, shapes, device, learned=False, backend=rewritten)


@pytest.mark.gpu
@pytest.mark.parametrize("allowed", ["all", "MATH", "EFFICIENT_ATTENTION"])
def test_decoding_in_sixteen_bits_by_whichever_attention_is_allowed(allowed):
    def attend(q, keys, values, mask):
        k, v = (t[:, :, None].expand(2, 2, 4, 96, 64).reshape(2, 8, 96, 64) for t in (keys, values))
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    torch.manual_seed(0)
    given = [torch.randn(2, heads, n, 64).bfloat16() for heads, n in ((8, 1), (2, 96), (2, 96))]
    mask = torch.arange(96) < torch.tensor([40, 90]).view(2, 1, 1, 1)
    exact = attend(*(each.double() for each in given), mask)
    given, compiled = (
        [each.cuda() for each in (*given, mask)],
        torch.compile(attend, backend=Backend()),
    )
    compiled(*given)  # the back ends may change once it is compiled
    backends = [b for name, b in SDPBackend.__members__.items() if allowed in ("all", name)]
    with sdpa_kernel([each for each in backends if each != SDPBackend.ERROR]):
        ours, eager = compiled(*given), attend(*given)
    assert ours.shape == eager.shape
    assert (ours.cpu() - exact).norm() <= 1.5 * (eager.cpu() - exact).norm()
    assert (ours.cpu() - exact).abs().max() <= 2**-7 * exact.abs().max()


def q_and_k(q, k, q_weight, k_weight, cos, sin):
    q, k = head_norm_and_rope(q, q_weight, cos, sin), head_norm_and_rope(k, k_weight, cos, sin)
    return F.scaled_dot_product_attention(q, k, k, enable_gqa=True)


Q_AND_K = [(2, 3, 64), (2, 3, 32), (16,), (16,), (3, 16), (3, 16)]


@pytest.mark.parametrize("learned", [False, True])
def test_q_and_k_are_right_in_one_call(learned, device):
    assert len(check(q_and_k, Q_AND_K, device, learned).fused) == 2


@pytest.mark.no_gpu
def test_q_and_k_of_a_few_tokens_share_a_launch(emulated):
    before = len(emulated.launches)
    check(q_and_k, Q_AND_K, learned=False)
    assert len(emulated.launches) == before + 1


def test_a_table_that_is_joined_from_parts_does_not_cut_the_rotation():
    def block(x, a, b):
        table = torch.cat([a, b], -1) * 2
        return idioms.interleaved(x, table, table)

    assert "RoPE" in check(block, [(4, 5, 16), (5, 6), (5, 10)], learned=False).fused[-1]


def test_inductor_keeps_a_norm_that_it_can_fuse_with_dropout():
    def block(x, residual, weight):
        return rms(F.dropout(x, 0.5) + residual, weight)

    def backend(module, inputs):
        run, fused[:], _ = _rewrite.rewrite(module, for_inductor=True)
        return run

    fused = [None]
    torch.compile(block, backend=backend)(*noise([ROWS, ROWS, (48,)]))
    assert fused == []


@torch.library.custom_op("normcupy_tests::by_expert", mutates_args=())
def by_expert(x: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    return (x[:, None] @ weights[experts])[:, 0].clone()


@by_expert.register_fake
def _(x, weights, experts):
    return x.new_empty(len(x), weights.shape[-1])


def test_a_gate_between_custom_products_that_share_their_indices():
    def mlp(x, up, down):
        experts, product = (x[:, 0] > 0).long(), torch.ops.normcupy_tests.by_expert
        return product(idioms.glu(product(x, up, experts), -1), down, experts).add_(1)

    assert check(mlp, [(5, 8), (2, 8, 16), (2, 8, 8)], learned=False).fused == ["SwiGLU"]
