"""torch.compile, on a GPU that other workers share."""

import re


def autotune_in_turn(take_gpu):
    """torch.compile picks its kernels by timing them, which it cannot do on a shared device."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    choose = CachingAutotuner.autotune_to_one_config

    def choose_alone(*args, **kwargs):
        with take_gpu():
            return choose(*args, **kwargs)

    CachingAutotuner.autotune_to_one_config = choose_alone


def compile_blocks(module, pattern, mode=None):
    """Compiles each submodule whose class's name matches, in place."""
    blocks = [each for each in module.modules() if re.search(pattern, type(each).__name__)]
    if not blocks:
        raise ValueError(f"no class in {type(module).__name__} matches {pattern!r}")
    for block in blocks:
        block.compile(mode=mode)
