"""Random programs with views and in-place updates, against eager torch in float64."""

import pytest
import torch
import torch_programs
from eager import our_masks
from torch_programs import FIRST_RESPELLED_SEED, FIRST_WIDE_SEED, check_program


def check_all(seeds, *arguments, **options):
    regions = 0
    for seed in seeds:
        torch.compiler.reset()
        regions += check_program(seed, *arguments, **options)
    assert regions > len(seeds) / 4


@pytest.mark.parametrize("first", range(0, 48, 6))
def test_programs_agree_with_eager(first, device):
    check_all(range(first, first + 6), device, torch.float32 if first % 12 else torch.float64)


@pytest.mark.parametrize("first", range(FIRST_RESPELLED_SEED, FIRST_RESPELLED_SEED + 18, 6))
def test_programs_that_assign_slices_and_fill_masks(first, device):
    check_all(range(first, first + 6), device)


@pytest.mark.no_gpu
@pytest.mark.parametrize("first", range(FIRST_WIDE_SEED, FIRST_WIDE_SEED + 24, 6))
def test_programs_of_any_of_torchs_functions(first):
    check_all(range(first, first + 6), "cpu", torch.float64)


@pytest.mark.no_gpu
@pytest.mark.parametrize("first", [200, 276])
def test_programs_with_symbolic_sizes(first):
    check_all(range(first, first + 6), "cpu", torch.float64, dynamic=True)


@pytest.fixture
def with_dropout(monkeypatch):
    """Gives programs many dropouts and softmaxes, and each of their runs the same keys."""
    run = torch_programs.Program.run

    def seeded(*arguments):
        torch.manual_seed(0)
        return run(*arguments)

    steps = ["F.dropout({a}, 0.3)"] * 2 + ["{a}.softmax(-1)", "{a}.log_softmax(-1)"]
    monkeypatch.setattr(torch_programs.Program, "run", seeded)
    monkeypatch.setattr(torch_programs, "UNARY", steps)
    with our_masks():
        yield


@pytest.mark.no_gpu
@pytest.mark.usefixtures("with_dropout")
def test_programs_with_dropout_and_softmax():
    check_all(range(400, 406), "cpu", torch.float64)


@pytest.mark.no_gpu
@pytest.mark.parametrize("first", [300, 304])
def test_programs_on_the_kernels(first, emulated):
    before = len(emulated.launches)
    check_all(range(first, first + 4), "cpu")
    assert len(emulated.launches) > before
