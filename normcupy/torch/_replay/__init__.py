"""Replays a rewritten graph as a CUDA graph, once a call of it has repeated.

Dynamo's guards have accepted a call before it gets here. `interface` finds from the trace how the
graph uses each input, or why it cannot be replayed. `replayer` keys a call by all that a recording
would freeze, and decides when to record. A `recording` reads weights where they lie. It copies the
other inputs into `slots` and its results out, so no caller holds its memory, and all recordings
share `pools`. `training` adds the backward pass, whose saved tensors stay there between calls.
`callers` keeps a recording from disturbing other threads. `cuda` has every call of `torch.cuda`, so
that tests can put a recorder for the CPU in its place.
"""

REPLAYED = "replayed"  # A call that was not replayed has the reason as its status.
