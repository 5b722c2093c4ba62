"""Whole jobs: published models with random weights, a loss and an optimiser, or `generate`.

A builder returns the module and a `forward(call)` for each batch. The longest batch comes first.
"""

from functools import partial

import torch

from benchmarks.harness.steps import device_time, run_round, wall_milliseconds
from benchmarks.peers import inductor, liger
from benchmarks.suites.catalog import Model, language_config
from benchmarks.suites.variants import Variant, VariantJob, patched, suits_liger, unchanged

NEW_TOKENS, SHORTEST_ROW = 48, 0.7
GRAPHS = "reduce-overhead"
# A recording keeps its memory, and each length has its own.
MEMORY_WITH_GRAPHS = 1.3

QWEN3_SMALL = {"width": 1024, "mlp": 3072, "heads": (16, 8), "head_dim": 128, "layers": 28}
QWEN3_SMALL |= {"family": "Qwen3", "vocabulary": 151936, "tie_word_embeddings": True}
LLAMA_1B = {"width": 2048, "mlp": 8192, "heads": (32, 8), "head_dim": 64, "layers": 16}
LLAMA_1B |= {"family": "Llama", "vocabulary": 128256, "tie_word_embeddings": True}
LLAMA_8B = LLAMA_1B | {"width": 4096, "mlp": 14336, "head_dim": 128, "layers": 32}
LLAMA_8B["tie_word_embeddings"] = False


def causal_model(**sizes):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(language_config(**sizes), dtype=torch.bfloat16)


def padded_batch(model, rows, length, on_the_left=False):
    """The rows' own lengths fall evenly from the whole length. Token 0 is the padding."""
    kept = torch.linspace(length, SHORTEST_ROW * length, rows).ceil()
    mask = (torch.arange(length) < kept[:, None]).long()
    mask = mask.flip(1) if on_the_left else mask
    tokens = torch.randint(3, model.config.vocab_size, (rows, length))
    return {"input_ids": tokens * mask, "attention_mask": mask}


def loss_on(batch, autocast):
    def forward(call):
        with torch.autocast(batch["input_ids"].device.type, torch.bfloat16, enabled=autocast):
            return call(**batch).loss

    return forward


def fine_tuning(lora=False, rows=4, lengths=(768, 413, 602, 290), **sizes):
    model = causal_model(**sizes)
    batches = [padded_batch(model, rows, length) for length in lengths]
    for batch in batches:
        labels = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
        batch.update(labels=labels, use_cache=False)
    if lora:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(
            task_type="CAUSAL_LM", r=16, lora_dropout=0.05, target_modules="all-linear"
        )
        model = get_peft_model(model, config)
    # PEFT keeps its adapters in float32.
    return model, [loss_on(batch, autocast=lora) for batch in batches]


def gpt2_pretraining(rows=8, lengths=(1024,) * 3, **sizes):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(**sizes))
    texts = [torch.randint(model.config.vocab_size, (rows, length)) for length in lengths]
    batches = [{"input_ids": text, "labels": text, "use_cache": False} for text in texts]
    return model, [loss_on(batch, autocast=True) for batch in batches]


def bert_classifying(rows=32, lengths=(312, 187, 251, 126), **sizes):
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(**sizes))
    labels = {"labels": torch.randint(2, (rows,))}
    batches = [padded_batch(model, rows, length) | labels for length in lengths]
    return model, [loss_on(batch, autocast=True) for batch in batches]


def chatting(rows=1, lengths=(310, 47, 152), **sizes):
    def reply(prompt, call):
        return call.generate(
            **prompt, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
        )

    model = causal_model(**sizes)
    prompts = [padded_batch(model, rows, length, on_the_left=True) for length in lengths]
    return model, [partial(reply, prompt) for prompt in prompts]


def denoising(side=64, **sizes):
    """The UNet of Stable Diffusion 1.5, with a guided and an unguided image in its batch."""
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(cross_attention_dim=768, **sizes).half()
    inputs = [torch.randn(shape).half() for shape in ((2, 4, side, side), (2,), (2, 77, 768))]
    return model, [lambda call: call(*inputs, return_dict=False)[0]] * 5


JOBS = {
    "finetune_qwen3": Model(
        partial(fine_tuning, **QWEN3_SMALL), "training", 16.5, "DecoderLayer$", liger=True
    ),
    "finetune_bert": Model(bert_classifying, "training", 6.5, "BertLayer$"),
    "denoise_sd15": Model(denoising, "inference", 5, convolutional=True),
    "lora_llama": Model(
        partial(fine_tuning, lora=True, **LLAMA_1B), "training", 15.5, "DecoderLayer$", liger=True
    ),
    "pretrain_gpt2": Model(gpt2_pretraining, "training", 14, "GPT2Block$"),
    "generate_qwen3": Model(partial(chatting, **QWEN3_SMALL), "generating", 2.5),
    "generate_llama_1b": Model(partial(chatting, rows=8, **LLAMA_1B), "generating", 4),
    "generate_llama_8b": Model(partial(chatting, **LLAMA_8B), "generating", 17),
}


def without_adapters(module):
    return module.get_base_model() if hasattr(module, "peft_config") else module


def with_liger(module, model):
    liger.apply_to(without_adapters(module))
    return module


def compiled_whole(module, model):
    if model.mode != "generating":
        return torch.compile(module, mode=GRAPHS)
    # Given a static cache, `generate` compiles its decoding step with CUDA graphs.
    module.generation_config.cache_implementation = "static"
    return module


def compiled_by_block(module, model, mode=None):
    inductor.compile_blocks(module, model.blocks, mode)
    if (inner := without_adapters(module)).can_generate():
        inner.loss_function = torch.compile(inner.loss_function)
    if mode == GRAPHS:  # Otherwise each block's call may count as a new step.
        module.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())
    return module


def has_blocks(model):
    return model.blocks


# The slowest to compile come first.
VARIANTS = {
    "inductor_graphs": Variant(compiled_whole),
    "inductor_block_graphs": Variant(partial(compiled_by_block, mode=GRAPHS), has_blocks),
    "inductor_blocks": Variant(compiled_by_block, has_blocks),
    "patch_graphs": Variant(partial(patched, cuda_graphs=True)),
    "patch": Variant(patched),
    "liger": Variant(with_liger, suits_liger),
    "eager": Variant(unchanged),
}


def steps_of(module, forwards, call, mode):
    if mode != "training":
        return [partial(torch.no_grad()(forward), call) for forward in forwards]
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def step(forward):
        loss = forward(call)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return [partial(step, forward) for forward in forwards]


class WholeJob(VariantJob):
    @property
    def gigabytes(self):
        records = self.model.mode == "training" and "graphs" in self.variant
        return self.model.gigabytes * (MEMORY_WITH_GRAPHS if records else 1)

    def run(self, turns, scratch):
        module, call, forwards, start = self.set_up(VARIANTS[self.variant], turns, scratch)
        steps = steps_of(module, forwards, call, self.model.mode)
        # One reply is dozens of decoding steps, and its times are given for a token.
        timed, tokens = (steps[-1:], NEW_TOKENS) if self.model.mode == "generating" else (steps, 1)
        first = steps[0]()
        figures = {"first_loss": float(first)} if self.model.mode == "training" else {}
        del first
        # A shape is compiled at its first call, and its CUDA graph recorded by its third.
        warm_up = [*steps[1:], *timed, *timed]
        for step in warm_up:
            run_round([step])
        warm_seconds = turns.clock() - start

        torch.cuda.empty_cache()  # What compiling reserved does not count.
        torch.cuda.reset_peak_memory_stats()
        run_round(timed)
        step_ms = wall_milliseconds(turns, timed)
        figures |= {
            "wall_ms": step_ms / tokens,
            "wait_s": max(0.0, warm_seconds - (1 + len(warm_up)) * step_ms / 1e3),
            "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        }
        figures |= device_time(turns, timed, profiles=1, tokens=tokens)
        figures["gpu_ms"] = figures["heavy_ms"] + figures["glue_ms"]
        yield self.row("jobs", module) | figures


def whole_jobs():
    return [
        WholeJob(name, key, model)
        for key, variant in VARIANTS.items()
        for name, model in JOBS.items()
        if variant.suits(model)
    ]
