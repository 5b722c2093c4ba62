"""`generate` with one graph for each step, beside the unpatched model with its dynamic cache."""

import copy
import functools
import gc
import pickle
import threading

import pytest
import torch
from patching import SIZES, assert_near, scrambled, transformers
from torch import nn

import normcupy.torch as nct
from normcupy.torch._patch import static_cache

_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma2": _SLIDING,
    "mistral": {"sliding_window": 12},
    "gpt_neox": {"attn_implementation": "eager"},
}


@pytest.fixture(autouse=True)
def short_caches(monkeypatch):
    monkeypatch.setattr(static_cache, "_SHORTEST", 16)


def replayed(device, family="llama", **settings):
    torch.manual_seed(0)
    sizes = SIZES | {"initializer_range": 0.3} | FAMILIES.get(family, {}) | settings
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes)
    )
    plain = copy.deepcopy(scrambled(model).to(device).eval())
    return model, plain, nct.patch(model, cuda_graphs=True)


def prompt(device, rows, length):
    mask = (torch.arange(length) >= torch.arange(rows)[:, None]).long()
    tokens = torch.randint(3, 64, (rows, length)) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def reply(model, given, tokens=6, **options):
    torch.manual_seed(1)
    return model.generate(
        **given, min_new_tokens=tokens, max_new_tokens=tokens, output_logits=True,
        return_dict_in_generate=True, **options,
    )  # fmt: skip


def assert_same(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_near(torch.stack(ours.logits), torch.stack(theirs.logits), 2e-4)
    for a, b in zip(ours.past_key_values.layers, theirs.past_key_values.layers, strict=True):
        assert (type(a), a.get_seq_length()) == (type(b), b.get_seq_length())
        assert_near(a.keys, b.keys, 2e-4)
        assert_near(a.values, b.values, 2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches_that_outgrow_their_caches(device, recorder, family):
    model, plain, report = replayed(device, family)
    given = prompt(device, 3, 9)
    assert_same(reply(model, given, 14), reply(plain, given, 14))
    assert (report.replayed, report.not_replayed) == ({"generate"}, {}), report
    # Each of two lengths has one step that is observed, and one that is counted.
    assert (recorder.recordings, recorder.replays) == (2, 9)


def test_mixed_requests_compile_little_and_keep_their_results(device, recorder):
    model, plain, report = replayed(device)
    held, pauses = [], 0
    for request in range(20):
        given, graphs = prompt(device, (1, 4, 2)[request % 3], 5 + request * 7 % 23), report.graphs
        options = {"do_sample": request % 2 == 1, "tokens": 3 + request % 4}
        held.append([reply(each, given, **options) for each in (model, plain)])
        pauses += report.graphs > graphs
    for ours, theirs in held:
        assert_same(ours, theirs)
    assert pauses <= 4
    assert recorder.replays > 50


def test_a_conversation_goes_on_from_its_cache(device, recorder):
    model, plain, _ = replayed(device, "gemma2")
    found, given = [], prompt(device, 1, 4)
    for each in (model, plain):
        first = reply(each, given)
        reply(each, given)
        tokens = torch.cat([first.sequences, given["input_ids"]], 1)
        more = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        found.append(reply(each, more, past_key_values=first.past_key_values))
    assert_same(*found)
    assert recorder.replays >= 10


def _double(module, args, y):
    return 2 * y


CHANGES = {
    "weight": lambda m: setattr(m.lm_head, "weight", nn.Parameter(m.lm_head.weight.flip(0))),
    "moved": lambda m: setattr((w := m.model.layers[1].mlp.up_proj.weight), "data", w.flip(0)),
    "number": lambda m: setattr(m.model.layers[1].self_attn, "scaling", 2.0),
    "outer number": lambda m: setattr(m.model.rotary_emb, "attention_scaling", 0.5),
    "hook": lambda m: m.model.layers[1].mlp.register_forward_hook(_double),
    "outer hook": lambda m: m.model.layers[0].register_forward_hook(_double),
    "order": lambda m: setattr(m.model, "layers", nn.ModuleList([*m.model.layers][::-1])),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_tokens_takes_effect(device, recorder, change):
    model, plain, _ = replayed(device)
    found, given = [], prompt(device, 2, 4)
    for each in (model, plain):

        def processor(tokens, scores, each=each):
            if tokens.shape[1] == 8:
                CHANGES[change](each)
            return scores

        found.append(reply(each, given, 10, logits_processor=[processor]))
    assert_same(*found)
    assert recorder.replays >= 2


@pytest.mark.parametrize("how", ["hook", "method", "between calls"])
def test_other_code_that_changes_one_block(device, recorder, how):
    found, given = [], prompt(device, 1, 4)
    for each in replayed(device, num_hidden_layers=3)[:2]:
        steps, prepare = [], each.prepare_inputs_for_generation

        def count(*_, each=each, steps=steps):
            steps.append(None)
            if len(steps) == 6:
                CHANGES["number"](each)

        @functools.wraps(prepare)
        def prepared(*args, prepare=prepare, count=count, **kwargs):
            return count() or prepare(*args, **kwargs)

        if how == "hook":
            each.register_forward_pre_hook(count)
        elif how == "method":
            each.prepare_inputs_for_generation = prepared
        else:
            reply(each, given)
            CHANGES["number"](each)
        found.append(reply(each, given, 10))
    assert_same(*found)
    assert recorder.replays >= 4


def test_code_that_edits_the_cache_between_steps(device, recorder):
    model, plain, report = replayed(device)
    found, given = [], prompt(device, 2, 4)
    for each in (model, plain):
        cache = transformers.DynamicCache(config=each.config)

        def processor(tokens, scores, cache=cache):
            if tokens.shape[1] in (8, 11):
                copy.deepcopy(cache)
                cache.layers[1].values = cache.layers[1].values * 0.5
            return scores

        found.append(reply(each, given, 10, past_key_values=cache, logits_processor=[processor]))
    assert_same(*found)
    assert recorder.replays >= 2
    assert "changes the cache" in report.not_replayed["generate"]


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 2},
        {"output_hidden_states": True},
        {"guidance_scale": 2.0},
    ],
    ids=str,
)
def test_other_ways_to_generate(device, recorder, options):
    model, plain, _ = replayed(device)
    given = prompt(device, 1, 5)
    assert_same(reply(model, given, **options), reply(plain, given, **options))


def test_adapters_that_take_turns(device, recorder):
    peft = pytest.importorskip("peft")
    found, given = [], prompt(device, 2, 4)
    for each in replayed(device)[:2]:
        torch.manual_seed(2)
        config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
        each = peft.get_peft_model(each, config, "a")
        each.add_adapter("b", copy.deepcopy(config))
        found.append([])
        for name in "aba":
            each.set_adapter(name)
            found[-1].append(reply(each.eval(), given))
        with each.disable_adapter():
            found[-1].append(reply(each, given))
    for ours, theirs in zip(*found, strict=True):
        assert_same(ours, theirs)
    assert recorder.replays >= 12


def test_what_is_saved_and_copied_is_the_models_own(device, recorder, tmp_path):
    model, plain, _ = replayed(device)
    given = prompt(device, 1, 5)
    expected = reply(plain, given)
    assert_same(reply(model, given), expected)
    for each, name in ((model, "ours"), (plain, "theirs")):
        each.save_pretrained(tmp_path / name)
    for path in (tmp_path / "theirs").iterdir():
        assert path.read_bytes() == (tmp_path / "ours" / path.name).read_bytes()
    assert b"normcupy" not in pickle.dumps(model)
    assert_same(reply(copy.deepcopy(model), given), expected)
    nct.unpatch(model)
    gc.collect()
    assert type(model) is type(plain)
    assert (recorder.recordings, len(recorder.alive)) == (2, 0)


def test_a_window_that_only_the_cache_has(device, recorder):
    model, plain, report = replayed(device, sliding_window=6)
    given = prompt(device, 2, 9)
    assert_same(reply(model, given), reply(plain, given))
    assert "window" in report.not_replayed["generate"]


def test_a_cache_with_a_window_of_its_own(device, recorder):
    model, plain, _ = replayed(device, "mistral")
    (config := copy.deepcopy(model.config)).sliding_window = 3
    given, cache = prompt(device, 2, 9), functools.partial(transformers.DynamicCache, config=config)
    assert_same(*(reply(each, given, past_key_values=cache()) for each in (model, plain)))


class _Counting(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, position_ids=None, inputs_embeds=None, **kwargs):
        x = self.model.embed_tokens(input_ids) + 0.1 * attention_mask.shape[1]
        return super().forward(None, attention_mask, position_ids, inputs_embeds=x, **kwargs)


def test_a_model_that_reads_the_length_of_its_mask(device, recorder):
    model = _Counting(transformers.LlamaConfig(**SIZES)).to(device)
    plain, given = copy.deepcopy(model), prompt(device, 2, 4)
    report = nct.patch(model, cuda_graphs=True)
    assert_same(reply(model, given), reply(plain, given))
    assert "reads the mask" in report.not_replayed["generate"]


@pytest.mark.parametrize("attributes", [{}, {"decoder": None}, {"text_decoder": "bytes"}])
def test_a_model_with_a_block_left_out(device, recorder, attributes):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).to(device)
    vars(model).update(attributes)
    plain, given = copy.deepcopy(model), prompt(device, 2, 4)
    report = nct.patch(model, cuda_graphs=True, exclude="model.layers.1")
    assert_same(reply(model, given), reply(plain, given))
    assert "model.layers.1 is not patched" in report.not_replayed["generate"]


@pytest.mark.parametrize("how", ["reorders", "calls", "looks ahead"])
def test_a_processor_that_uses_the_model_or_its_cache(device, recorder, how):
    model, plain, report = replayed(device)
    found, given = [], prompt(device, 1, 4)
    for each in (model, plain):
        cache = transformers.DynamicCache(config=each.config)

        def processor(tokens, scores, each=each, cache=cache):
            if tokens.shape[1] == 8 and how == "reorders":
                cache.layers.reverse()
            elif tokens.shape[1] == 8:
                own = cache if how == "looks ahead" else None
                scores = scores + each(input_ids=tokens[:, :2], past_key_values=own).logits[:, -1]
                if own is not None:
                    cache.crop(-2)
            return scores

        found.append(reply(each, given, 8, past_key_values=cache, logits_processor=[processor]))
    assert_same(*found)
    assert (report.replayed, report.left) == ({"generate"}, {})


def test_an_odd_head_is_part_of_the_step(device, recorder):
    model, plain, report = replayed(device, vocab_size=8195)
    given = prompt(device, 2, 5)
    assert type(model.lm_head) is not nn.Linear
    assert_same(reply(model, given), reply(plain, given))
    assert report.replayed == {"generate"}, report


def test_nothing_is_recorded_while_another_thread_may_sample(device, recorder):
    (model, plain, report), (other, _, _) = replayed(device), replayed(device)
    given, has_begun, may_end = prompt(device, 1, 4), threading.Event(), threading.Event()

    def waiting(tokens, scores):
        has_begun.set()
        may_end.wait(100)
        return scores

    options = {"tokens": 1, "logits_processor": [waiting]}
    (thread := threading.Thread(target=reply, args=(other, given), kwargs=options)).start()
    has_begun.wait(100)
    found, reason = reply(model, given), report.not_replayed.get("generate")
    may_end.set()
    thread.join()
    assert recorder.recordings == 0
    assert "other threads" in reason
    for each in (found, reply(model, given)):
        assert_same(each, reply(plain, given))
    assert report.replayed == {"generate"}


def test_transformers_compiles_a_static_cache_with_our_backend(device, recorder):
    model, plain, _ = replayed(device)
    nct.unpatch(model)
    given, config = prompt(device, 2, 9), transformers.CompileConfig(backend="normcupy")
    config._compile_all_devices = True
    ours = reply(model, given, cache_implementation="static", compile_config=config)
    assert_near(torch.stack(ours.logits), torch.stack(reply(plain, given).logits), 2e-4)
    assert recorder.replays >= 3
