"""Imports the modules that the models come from, without starting CUDA."""

import importlib
import sys

# transformers imports torchao if it can, and that starts CUDA, which a forked worker cannot use.
sys.modules["torchao"] = None

for family in ("llama", "qwen3", "gemma3", "vit", "convnext", "gpt2", "bert"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
for package in ("autoencoders", "transformers", "unets"):
    importlib.import_module(f"diffusers.models.{package}")
