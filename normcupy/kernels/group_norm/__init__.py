"""GroupNorm. Nothing here is public."""
