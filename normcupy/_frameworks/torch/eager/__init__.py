"""Plain tensors in eager mode bypass torch's dispatcher and go straight to the back ends.

That costs a fraction of what a registered operator does. It needs torch's private names.
"""
