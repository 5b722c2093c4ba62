"""A training step on padded batches seldom waits for the GPU, and computes what it always did."""

import copy
import pickle

import pytest
import torch
from families import FAMILIES
from patching import SIZES, assert_near, gradients, language_model, transformers
from torch.utils.checkpoint import checkpoint

import normcupy.torch as nct
from normcupy.torch._patch import padding


@pytest.fixture
def masks(monkeypatch):
    """Notes whether each mask that a model asks for is built."""
    built, build = [], transformers.masking_utils.sdpa_mask
    padding._register()

    def noting(*args, **kwargs):
        built.append((mask := build(*args, **kwargs)) is not None)
        return mask

    monkeypatch.setattr(transformers.masking_utils, "sdpa_mask", noting)
    return built


def batch(device, is_padded, length=9):
    tokens = torch.randint(3, 60, (2, length), device=device)
    mask = torch.ones_like(tokens)
    mask[1, 6:] = not is_padded
    return {"input_ids": tokens, "attention_mask": mask}


def twins(model, device, **options):
    for module in model.to(device).train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    plain = copy.deepcopy(model)
    nct.patch(model, cuda_graphs=True, **options)
    return model, plain


def assert_same_steps(models, device, call):
    # The fourth batch is the first that has no padding, and is taken to have some.
    for is_padded in (True, True, True, False, False, True, False, False):
        inputs, outcomes = batch(device, is_padded), []
        for model in models:
            model.zero_grad()
            (y := call(model, inputs)).sin().sum().backward()
            outcomes.append((y, gradients(model)))
        for ours, theirs in zip(*outcomes, strict=True):
            assert_near(ours, theirs, 1e-4)


def hidden_states(model, inputs, **more):
    return model(**inputs, use_cache=False, **more)[0]


@pytest.mark.parametrize("family", ["llama", "gemma2", "bert", "modernbert"])
def test_a_batch_with_no_padding_among_padded_ones(device, recorder, family):
    assert_same_steps(twins(FAMILIES[family]()[0], device), device, hidden_states)


def layers_of(model):
    lists = (name for name, each in model.named_modules() if isinstance(each, torch.nn.ModuleList))
    return next(lists)


def assert_assumes_padding(models, device, masks):
    hidden_states(models[0], batch(device, True))
    inputs, outcomes = batch(device, False), []
    for model in models:
        masks.clear()
        outcomes.append((hidden_states(model, inputs), all(masks)))
    assert [is_built for _, is_built in outcomes] == [True, False]
    assert_near(outcomes[0][0], outcomes[1][0], 1e-4)


@pytest.mark.parametrize("family", sorted(padding.MODEL_TYPES))
def test_a_full_mask_means_the_same_as_none(device, recorder, masks, family):
    defaults = transformers.AutoConfig.for_model(family).to_dict()
    small = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "hidden_dim": 48}
    small |= {"attention_dropout": 0.0, "initializer_range": 0.2}
    settings = SIZES | {key: value for key, value in small.items() if key in defaults}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModel.from_config(config, attn_implementation="sdpa")
    assert_assumes_padding(twins(model, device, exclude=layers_of(model)), device, masks)


def test_adapters_and_checkpointed_layers(device, recorder, masks):
    peft = pytest.importorskip("peft")
    model = language_model("llama")
    (
        getattr(model, "activation_checkpointing_enable", None)
        or model.gradient_checkpointing_enable
    )()
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
    assert_assumes_padding(
        models := twins(peft.get_peft_model(model, config), device), device, masks
    )
    assert_same_steps(models, device, hidden_states)


def test_copies_of_the_body(device, recorder, masks):
    model, plain = twins(language_model("qwen3").model, device)
    nct.patch(model, cuda_graphs=True)
    assert_assumes_padding((copy.deepcopy(model), pickle.loads(pickle.dumps(model))), device, masks)
    assert len(model(**batch(device, True), output_hidden_states=True).hidden_states) == 3
    nct.unpatch(model)
    assert type(model) is type(plain)


def test_a_config_that_chooses_its_own_causality(device, recorder):
    (model := FAMILIES["bert"]()[0]).config.is_causal = True
    assert_same_steps(twins(model, device), device, hidden_states)


@pytest.mark.parametrize("way", ["class", "instance", "hook", "function"])
def test_code_of_the_users_that_sees_both_ways_without_a_mask(device, recorder, monkeypatch, way):
    models = twins(language_model("llama"), device, exclude="model.layers")
    functions = transformers.AttentionInterface._global_mapping
    kind = type(models[1].model.layers[1].self_attn)

    def both_ways(function):
        return lambda *args, **kwargs: function(*args, **kwargs, is_causal=False)

    if way == "function":
        monkeypatch.setitem(functions, "sdpa", both_ways(functions["sdpa"]))
    for attention in (each.model.layers[1].self_attn for each in models):
        if way == "class":
            attention.__class__ = type("Own", (kind,), {"forward": both_ways(kind.forward)})
        elif way == "instance":
            attention.forward = both_ways(attention.forward)
        elif way == "hook":
            attention.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"is_causal": False}), with_kwargs=True
            )
    assert_same_steps(models, device, hidden_states)


def test_a_longer_batch_gets_no_mask_that_it_does_not_need(device, recorder, masks):
    model, _ = twins(language_model("llama"), device, exclude="model.layers")
    hidden_states(model, batch(device, True))
    hidden_states(model, batch(device, False, length=40))
    assert masks == [True, False]


def test_flash_attention_alone_gets_no_mask(device, recorder, masks):
    model, _ = twins(language_model("llama").bfloat16(), device, exclude="model.layers")
    hidden_states(model, batch(device, True))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        hidden_states(model, batch(device, False))
    assert masks == [True, False]


def test_training_does_not_make_another_model_compile_again(device, recorder, monkeypatch):
    utilities = transformers.masking_utils
    monkeypatch.setitem(
        utilities.AttentionMaskInterface._global_mapping, "sdpa", utilities.sdpa_mask
    )
    model, plain = twins(language_model("llama"), device, exclude="model.layers")
    teacher, inputs = torch.compile(plain, backend="eager", fullgraph=True), batch(device, True)
    hidden_states(teacher, inputs)
    expected = hidden_states(model, inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(hidden_states(teacher, inputs), expected, 1e-4)


def test_attention_that_is_causal_only_by_its_mask(device, recorder):
    model = language_model("llama")
    model.model.layers[1].self_attn.is_causal = False
    assert_same_steps(twins(model, device), device, hidden_states)


def test_a_call_that_chooses_its_own_causality(device, recorder):
    models = twins(FAMILIES["bert"]()[0], device)
    assert_same_steps(models, device, lambda *given: hidden_states(*given, is_causal=True))


def test_a_checkpoint_around_the_whole_model(device, recorder):
    def call(*given):
        return checkpoint(hidden_states, *given, use_reentrant=False)

    assert_same_steps(twins(language_model("llama"), device), device, call)


def test_it_asks_ever_less_often_and_notices_when_the_padding_ends(
    device, recorder, masks, monkeypatch
):
    model, _ = twins(language_model("llama"), device)
    questions, answer = [], torch.Tensor.__bool__

    def asked(tensor):
        questions.append(len(masks))
        return answer(tensor)

    monkeypatch.setattr(torch.Tensor, "__bool__", asked)
    for step in range(16):
        hidden_states(model, batch(device, step < 10)).sum().backward()
    assert sorted({*questions}) == [0, 2, 6, 14, 15]
    assert masks == [True] * 14 + [False] * 2
