"""The registered operators: transforms of traced programs, and life without private names."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch_calls import EACH_OP, assert_same, case, exported, run_python

from normcupy._frameworks.torch import private


@EACH_OP
def test_other_transforms_of_an_exported_program(device, name):
    ours, expected, batch = case(name, device, batch=(2,))
    tensors = [tensor[0] for tensor in batch]
    program = exported(ours, [tensor.detach() for tensor in tensors])
    found = []
    for function in (program, expected):
        y = torch.vmap(function)(*batch)
        found.append((y, *torch.autograd.grad(y.sin().sum(), batch)))
    for pair in zip(*found, strict=True):
        assert_same(*pair)
    for pair in zip(
        torch.func.grad(lambda given: program(*given).sin().sum())(tensors),
        torch.autograd.grad(expected(*tensors).sin().sum(), tensors),
        strict=True,
    ):
        assert_same(*pair)


WITHOUT_EACH_NAME = """
import functools, gc, os, traceback, torch, torch._dynamo, pytest, checks

class Without:
    '''Stands in for a class, less one attribute.'''
    def __init__(self, owner, name):
        vars(self).update(owner=owner, name=name)
    def __call__(self, *arguments):
        return self.owner(*arguments)
    def __mro_entries__(self, bases):
        return (self.owner,)
    def __getattr__(self, name):
        if name == self.name:
            raise AttributeError(name)
        return getattr(self.owner, name)

def check(path):
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, torch)
    # torch's own code needs some of these, so they are hidden only while the names are checked.
    with pytest.MonkeyPatch.context() as patch:
        if isinstance(owner, type(torch)):
            patch.delattr(owner, name)
        else:
            parent = functools.reduce(getattr, owners[:-1], torch)
            patch.setattr(parent, owners[-1], Without(owner, name))
        from normcupy._frameworks.torch import private
    assert not private.PRESENT
    for each in [*vars(private)]:
        if each not in ("PRESENT", "is_called_by_inductor", "traceback") and each[:2] != "__":
            delattr(private, each)

    import torch_calls
    for op in torch_calls.CASES:
        ours, expected, tensors = torch_calls.case(op, DEVICE)
        for _ in range(2):
            torch_calls.assert_trains_alike(ours, expected, tensors)
    if path == NAMES[-1]:
        torch_calls.check_repeat_calls(DEVICE)
        import torch_modes
        for mode in torch_modes.MODES.values():
            torch_modes.check(mode, *torch_calls.case("add_layer_norm", DEVICE, torch.float64))
    torch_calls.check_a_write_through_out(DEVICE)
    print(path, flush=True)

gc.disable()  # each child would walk, and so copy, all of torch
for path in NAMES:
    if DEVICE == "cuda":  # which a forked child may not start
        sys.exit(check(path))
    if not os.fork():
        try:
            check(path)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.wait()[1] == 0, path
"""


def test_calls_are_right_without_any_one_private_name(device):
    assert private.PRESENT
    names = private.NAMES if device == "cpu" else private.NAMES[-1:]
    script = f"NAMES, DEVICE = {names!r}, {device!r}\n{WITHOUT_EACH_NAME}"
    assert run_python(script).split() == list(names)


def is_hidden(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def hidden_names(tree):
    """The private names that a file takes from torch, reads as attributes, or spells as strings."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield from (
                    f"torch:{each}" for each in parts if parts[0] == "torch" and is_hidden(each)
                )
        elif isinstance(node, ast.Attribute) and is_hidden(node.attr):
            if ast.unparse(node).startswith("torch."):
                yield f"torch:{node.attr}"
            elif ast.unparse(node.value) != "self":
                yield node.attr
        elif isinstance(node, ast.Constant) and re.fullmatch(
            r"(torch\.)?_[A-Za-z][\w.]*", str(node.value)
        ):
            yield node.value


def torchs_names():
    module, tensor = torch.nn.Linear(1, 1), torch.ones(1)
    owners = (torch, torch._C, torch.compiler, torch.nn.modules.module, torch.autograd.Function)
    return {
        name
        for owner in (*owners, module, tensor, torch.ops.aten.add.Tensor, torch.autograd.forward_ad)
        for name in dir(owner)
    }


@pytest.mark.no_gpu
def test_private_names_are_in_one_package():
    home, known = Path(private.__file__).parent, torchs_names()
    found = {
        (path.name, name)
        for path in home.parents[2].rglob("*.py")
        if path.parent != home
        for name in hidden_names(ast.parse(path.read_text()))
        if name in known or name.startswith(("torch", "_dynamo", "_checkpoint"))
    }
    assert {name for _, name in found} <= {"_P", "_classes"}, found  # which are also names of ours
    planted = "import torch._dynamo; from torch import _C; torch.a._b; m._modules; f('_version')"
    expected = {"torch:_dynamo", "torch:_C", "torch:_b", "_modules", "_version"}
    assert set(hidden_names(ast.parse(planted))) == expected
    assert {"_modules", "_version"} <= known


@pytest.mark.no_gpu
def test_every_private_name_that_a_call_uses_is_checked():
    listed = {part for name in private.NAMES for part in name.split(".")}
    listed |= {"_cuda_getCurrentRawStream", "_torchdynamo_disable"}  # one that is set, not read
    tree = ast.parse(Path(private.__file__).read_text())
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert set(filter(is_hidden, used)) <= listed


@pytest.mark.no_gpu
def test_an_old_torch_is_told_the_version_needed():
    script = """
import pytest, torch, normcupy as nc
torch.__version__ = "2.9.1+cu128"
del torch.Tensor.__dlpack_c_exchange_api__
x = torch.ones(2, 8)
for call in (lambda: nc.rms_norm(x), lambda: nc.rms_norm(x.numpy(), x[0]), lambda: nc.torch):
    with pytest.raises(ImportError, match="torch is 2.9.1.*2.10 or later"):
        call()
"""
    run_python(script)
