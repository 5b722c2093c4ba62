"""The CUDA kernels and their launch planners. Nothing here is public."""
