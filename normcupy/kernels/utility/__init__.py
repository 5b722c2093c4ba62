"""The copy and sum kernels, which serve the other families. Nothing here is public."""
