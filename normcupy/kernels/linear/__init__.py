"""Products of a few rows with large weights, and the formulas before and after them."""
