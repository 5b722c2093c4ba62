"""Whole models: a few layers of each at real widths, with random weights."""

# The modules that the catalog's models come from.
LIBRARIES = [
    *(
        f"transformers.models.{family}.modeling_{family}"
        for family in ("llama", "qwen3", "gemma3", "vit", "convnext")
    ),
    "diffusers.models.autoencoders",
    "diffusers.models.transformers",
    "diffusers.models.unets",
]
