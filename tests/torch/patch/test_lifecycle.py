"""A patched model with copies, compilers, offloading and adapters."""

import copy
import gc
import io
import weakref
from collections import Counter

import pytest
import torch
from patching import (
    SIZES,
    TOKENS,
    assert_patch_changes_nothing,
    kinds_in,
    regions_run,
    scrambled,
    small_model,
    transformers,
)
from torch import nn

import normcupy.torch as nct
from normcupy._frameworks.torch import storage


def by_hand(module):
    replica = object.__new__(type(module))
    vars(replica).update(vars(module))
    return replica


@pytest.mark.parametrize("shallow", [nn.Module._replicate_for_data_parallel, copy.copy, by_hand])
def test_a_shallow_copy_runs_its_own_weights(device, shallow):
    norm, x = nn.RMSNorm(8, device=device), torch.randn(3, 8, device=device)
    nct.patch(norm, blocks=False)
    replica, expected = shallow(norm), norm(x)
    replica._parameters = {}
    replica.weight = 2 * norm.weight
    with regions_run() as regions:
        assert torch.equal(replica(x), 2 * expected)
    assert regions
    assert torch.equal(norm(x), expected)


@pytest.mark.no_gpu
def test_a_dropped_model_is_freed_at_once():
    model = small_model("gemma")
    gc.collect()
    gc.disable()
    try:
        report = nct.patch(model, blocks=False)
        alive = [weakref.ref(each) for each in (*model.parameters(), *model.modules())]
        del model
        assert report.replaced
        assert not [each() for each in alive if each() is not None]
    finally:
        gc.enable()


@pytest.mark.no_gpu
def test_the_class_looks_the_same_and_comes_back():
    model = small_model("llama")
    text, kinds = str(model), [type(module) for module in model.modules()]
    nct.patch(model, blocks=False)
    assert str(model) == text
    assert all(map(isinstance, model.modules(), kinds))
    nct.unpatch(model)
    assert [type(module) for module in model.modules()] == kinds
    assert not any("normcupy" in key for module in model.modules() for key in vars(module))


@pytest.mark.no_gpu
def test_a_parametrisation_added_over_the_patch():
    norm, x = nn.LayerNorm(8), torch.randn(3, 8)
    nct.patch(norm, blocks=False)
    nn.utils.parametrize.register_parametrization(norm, "weight", tanh := nn.Tanh())
    calls = []
    tanh.register_forward_hook(lambda *_: calls.append(1))
    expected = nn.functional.layer_norm(x, (8,)) * torch.ones(8).tanh()
    torch.testing.assert_close(norm(x), expected)
    assert len(calls) == 1
    torch.testing.assert_close(copy.deepcopy(norm)(x), expected)
    nct.unpatch(norm)
    torch.testing.assert_close(norm(x), expected)


def compiled_graphs(model, blocks, run):
    """With Dynamo's default limits. `run` is called with several sizes."""
    graphs = []
    torch.compiler.reset()
    for block in blocks:
        block.compile(fullgraph=True, backend=backend_into(graphs))
    return graphs, [run(model, size) for size in (4, 6, 8)]


_backends = {}


def backend_into(graphs):
    """One object for each list, since a new backend is a reason to recompile."""
    return _backends.setdefault(id(graphs), lambda graph, _: graphs.append(graph) or graph)


def assert_compiles_as_unpatched(model, blocks_of, run):
    plain = copy.deepcopy(model)
    nct.patch(model, blocks=False)
    (graphs, found), (plain_graphs, expected) = (
        compiled_graphs(each, blocks_of(each), run) for each in (model, plain)
    )
    assert len(graphs) == len(plain_graphs)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    return graphs


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_layers_compiled_one_by_one_share_their_graphs(device, family):
    extra = {"layer_types": ["full_attention"] * 12} if family != "llama" else {}
    config = transformers.AutoConfig.for_model(family, **SIZES | {"num_hidden_layers": 12}, **extra)
    model = scrambled(transformers.AutoModel.from_config(config)).to(device)
    graphs = assert_compiles_as_unpatched(
        model,
        lambda model: model.layers,
        lambda model, size: model(
            TOKENS.to(device).repeat(1, 2)[:, :size].clone(), use_cache=False
        )[0],
    )
    assert not any("normcupy" in graph.code for graph in graphs)


@pytest.mark.no_gpu
def test_many_classes_compiled_alone_do_not_share_a_limit():
    torch.compiler.reset()
    for index in range(10):
        norm = type(f"Norm{index}", (nn.RMSNorm,), {})(4 + index)
        nct.patch(norm, blocks=False)
        norm.compile(fullgraph=True, backend="eager")
        torch.testing.assert_close(norm(torch.ones(4 + index)), torch.ones(4 + index))


def test_repeated_diffusion_blocks_share_their_graphs(device, diffusers):
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=0, num_single_layers=10, attention_head_dim=8,
        num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    ).to(device)  # fmt: skip

    @torch.no_grad()
    def run(model, size):
        torch.manual_seed(0)
        shapes = (1, size, 4), (1, 3, 8), (1, 8), (1,), (size, 3), (3, 3)
        return model(*(torch.rand(shape, device=device) for shape in shapes))[0]

    graphs = assert_compiles_as_unpatched(model, lambda m: m.single_transformer_blocks, run)
    assert not any("normcupy" in graph.code for graph in graphs)


def resnet_block(device):
    from diffusers.models.resnet import ResnetBlock2D

    block = ResnetBlock2D(in_channels=8, out_channels=16, temb_channels=4, groups=2)
    tensors = torch.randn(2, 8, 5, 6, device=device), torch.randn(2, 4, device=device)
    return scrambled(block).to(device), tensors


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("image", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_resnet_block_keeps_its_strides_in_both_modes_and_compiled(
    device, diffusers, weights, image
):
    block, (x, temb) = resnet_block(device)
    plain = copy.deepcopy(block.to(memory_format=weights))
    x = x.contiguous(memory_format=image)
    nct.patch(block, blocks=False)
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(block, fullgraph=True, backend=backend_into(graphs))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for training in (False, True):
            block.train(training), plain.train(training)
            for call in (compiled, block):
                torch.testing.assert_close(
                    call(x, temb), plain(x, temb), rtol=1e-4, atol=1e-4, check_stride=True
                )
    assert graphs and not any("normcupy" in graph.code for graph in graphs)


@pytest.mark.parametrize("patched_first", [False, True])
def test_lora_on_a_resnet_blocks_convolutions(device, diffusers, patched_first):
    peft = pytest.importorskip("peft")
    block, tensors = resnet_block(device)
    if patched_first:
        nct.patch(block, blocks=False)
    config = peft.LoraConfig(r=2, target_modules=["conv1", "conv2"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, block)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        early = block(*tensors)
        nct.unpatch(block)
        torch.testing.assert_close(early, block(*tensors), rtol=1e-4, atol=1e-4)
    report = assert_patch_changes_nothing(block, lambda block: block(*tensors))
    assert kinds_in([report.replaced[""]]) == {"groupnorm", "silu"}


@pytest.mark.parametrize("how", ["cpu_offload", "device_map"])
@pytest.mark.parametrize(("patched_first", "blocks"), [(False, False), (True, True)])
def test_offloading(device, how, patched_first, blocks, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, tokens = small_model("llama").to(device), TOKENS.to(device)
    expected = model(tokens).logits
    if how == "device_map":
        model.save_pretrained(tmp_path)
        places = dict.fromkeys(
            ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"),
            0 if device == "cuda" else "cpu",
        )
        places |= {"model.layers.1": "disk", "model.norm": "disk"}
        model = type(model).from_pretrained(
            tmp_path, device_map=places, offload_folder=tmp_path / "rest"
        )
    report = nct.patch(model, blocks=blocks) if patched_first else None
    if how == "cpu_offload":
        accelerate.cpu_offload(model, torch.device(device))
    report = report or nct.patch(model, blocks=blocks)
    for patched in (True, False):
        with regions_run() as regions, torch.no_grad():
            torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-5)
        counts = Counter(kind for region in regions for kind in kinds_in([region]))
        assert counts == ({"rmsnorm": 5, "silu": 2} if patched else {})
        nct.unpatch(model)
    assert blocks or (len(report.replaced), report.left) == (7, {})


@pytest.mark.no_gpu
def test_a_forward_that_something_else_replaced_is_left():
    norm = nn.LayerNorm(8)
    norm.forward = lambda x: x
    assert "something else has replaced its forward" in nct.patch(norm).left[""]


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_the_report_lists_only_the_experts_gates_that_run(device, implementation):
    config = transformers.AutoConfig.for_model(
        "mixtral", **SIZES, num_local_experts=2, experts_implementation=implementation
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    report = assert_patch_changes_nothing(model, lambda model: model(TOKENS.to(device)).logits)
    gates = [name for name in report.replaced if name.endswith("experts")]
    assert len(gates) == (0 if implementation == "eager" else 2)
    assert all(kinds_in([report.replaced[name]]) == {"silu"} for name in gates)
    assert len(gates) + len(report.left) == 2


@pytest.mark.no_gpu
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_symbolic_batch(strict):
    layer = small_model("gemma").model.layers[0]
    model, x = nn.Sequential(layer.input_layernorm, layer.mlp), torch.randn(5, 3, 32)
    expected = model(x)
    nct.patch(model, blocks=False)
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (x[:2],), dynamic_shapes=batch, strict=strict)
    assert "normcupy" not in program.graph_module.code
    torch.export.save(program, saved := io.BytesIO())
    torch.testing.assert_close(
        torch.export.load(io.BytesIO(saved.getvalue())).module()(x), expected
    )


@pytest.mark.no_gpu
def test_export_to_onnx():
    runtime = pytest.importorskip("onnxruntime")
    layer = small_model("llama").model.layers[0]
    model, x = nn.Sequential(layer.input_layernorm, layer.mlp).eval(), torch.randn(5, 3, 32)
    expected = model(x)
    assert len(nct.patch(model, blocks=False).replaced) == 2
    proto = torch.onnx.export(model, (x,), verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = runtime.InferenceSession(proto.SerializeToString())
    (found,) = session.run(None, {proto.graph.input[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected)


@pytest.mark.no_gpu
@pytest.mark.parametrize("strict", [False, True])
def test_a_number_of_rows_that_depends_on_data(strict):
    class Routed(nn.Sequential):
        def forward(self, x):
            return super().forward(x[x[:, 0] > 0])

    layer = small_model("llama").model.layers[0]
    model, x = Routed(layer.input_layernorm, layer.mlp), torch.randn(9, 32)
    expected = model(-x)
    nct.patch(model, blocks=False)
    program = torch.export.export(model, (x,), strict=strict)
    assert "normcupy" not in program.graph_module.code
    torch.testing.assert_close(program.module()(-x), expected)


@pytest.mark.no_gpu
def test_patching_again_under_another_subclass():
    """As FSDP makes one."""
    norm = nn.LayerNorm(8)
    nct.patch(norm, blocks=False)
    norm.__class__ = over = type("Sharded", (type(norm),), {})
    assert nct.patch(norm, blocks=False).replaced
    with regions_run() as regions:
        norm(torch.ones(8))
    assert (type(norm), kinds_in(regions)) == (over, {"layernorm"})


@pytest.mark.no_gpu
def test_a_class_that_cannot_be_subclassed_is_left():
    class Final(nn.LayerNorm):
        def __init_subclass__(cls):
            raise TypeError("final")

    assert "final" in nct.patch(Final(8)).left[""]


@pytest.mark.no_gpu
def test_intermediates_are_freed_as_in_the_original(diffusers, monkeypatch):
    from diffusers.models.resnet import ResnetBlock2D

    def watched(*args, **kwargs):
        alive.append([each() is not None for each in made])
        made.append(weakref.ref(y := empty(*args, **kwargs)))
        return y

    block = ResnetBlock2D(in_channels=32, temb_channels=None).eval()
    assert "" in nct.patch(block, blocks=False).replaced
    made, alive, empty = [], [], storage.empty  # which makes our results on the CPU
    monkeypatch.setattr(storage, "empty", watched)
    with torch.no_grad():
        block(torch.randn(1, 32, 4, 4), None)
    assert alive == [[], [False], [False, False]]
