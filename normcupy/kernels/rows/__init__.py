"""The kernels that run formulas over rows, and their planner. Nothing here is public."""
