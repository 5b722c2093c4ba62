"""The gated activations. Nothing here is public."""
