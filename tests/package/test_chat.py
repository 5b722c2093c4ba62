"""The example of a language model gives transformers' greedy tokens."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from backends import has_gpu

from examples import chat

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def greedy(model, prompt, count):
    replied = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count)
    return replied[0, len(prompt) :].tolist()


@pytest.mark.no_gpu
@pytest.mark.skipif(has_gpu(), reason="the stored bfloat16 weights may break a tie another way")
def test_the_real_model():
    config, weights, tokenizer = chat.load(chat.DEFAULT_MODEL)
    prompt = tokenizer.encode("The capital of France is")
    found = list(chat.Decoder(config, weights, len(prompt) + 6).generate(prompt))
    model = transformers.LlamaForCausalLM.from_pretrained(chat.DEFAULT_MODEL, dtype="float32")
    assert found == greedy(model, prompt, 6)
    assert "Paris" in tokenizer.decode(found)


@pytest.mark.parametrize("rope", [None, LLAMA_3], ids=["default", "llama3"])
@pytest.mark.parametrize("_", [pytest.param(chat.xp.__name__, marks=[pytest.mark.gpu] * has_gpu())])
def test_random_weights(_, rope):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 200}
    config = transformers.LlamaConfig(
        **sizes, rope_parameters=rope, initializer_range=0.2, eos_token_id=None
    )
    model = transformers.LlamaForCausalLM(config).eval()
    weights = {name: chat.xp.asarray(each.numpy()) for name, each in model.state_dict().items()}
    decoder = chat.Decoder(config, weights, 24)
    for prompt in ([5, 9, 3, 77], [8]):  # The second finds the first one's keys in the cache.
        found = list(itertools.islice(decoder.generate(prompt), 20))
        assert found == greedy(model, prompt, 20)


@pytest.mark.no_gpu
def test_it_answers_from_a_folder_with_no_torch(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat.DEFAULT_MODEL)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=len(tokenizer))
    for each in (tokenizer, transformers.LlamaForCausalLM(config).bfloat16()):
        each.save_pretrained(tmp_path)
    script = "import sys; sys.modules['torch'] = None; from examples import chat; chat.main()"
    command = [sys.executable, "-c", script, "Hi", "--model", tmp_path, "--tokens", "3"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "tokens a second" in printed
