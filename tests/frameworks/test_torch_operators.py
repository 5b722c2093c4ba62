"""The registered operators: derivatives through traced programs, and life without private names."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_torch import EACH_OP, assert_same, case
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import normcupy as nc
import normcupy.torch as nct
from normcupy._frameworks.torch import private

NO_JVP = {"expected_exception": NotImplementedError, "match": "jvp"}


def exported(function, tensors):
    module = type("Model", (nn.Module,), {"forward": lambda self, tensors: function(*tensors)})()
    program = torch.export.export(module, (list(tensors),)).module()
    return lambda *tensors: program(list(tensors))


def traced(function, tensors):
    return make_fx(lambda *given: function(*given))(*tensors)


def by_dual_tensor(function, primal):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(primal, primal))).tangent


FORWARD_MODES = (
    by_dual_tensor,
    torch.no_grad()(by_dual_tensor),
    lambda function, primal: torch.func.jvp(function, (primal,), (primal,)),
    lambda function, primal: torch.func.jacfwd(function)(primal),
    lambda function, primal: torch.func.jvp(torch.vmap(function), (primal[None],), (primal[None],)),
)


def assert_refuses_every_tangent(function, tensors):
    for place, primal in enumerate(tensors):

        def of_one(tensor, place=place):
            return function(*tensors[:place], tensor, *tensors[place + 1 :]).sum() + tensor.sum()

        for mode in FORWARD_MODES:
            with pytest.raises(**NO_JVP):
                mode(of_one, primal)


@EACH_OP
@pytest.mark.parametrize("trace", [lambda function, _: function, exported, traced])
def test_forward_mode_raises(device, name, trace):
    ours, expected, tensors = case(name, device)
    tensors = [tensor.detach() for tensor in tensors]
    program = trace(ours, tensors)
    assert_refuses_every_tangent(program, tensors)
    # A tangent that does not reach the op is no reason to refuse.
    scale = torch.ones((), device=device)
    tangent = torch.func.jvp(lambda scale: scale * program(*tensors), (scale,), (scale,))[1]
    assert_same(tangent, expected(*tensors))


@EACH_OP
def test_forward_mode_raises_in_a_backward_operator(device, name):
    ours, _, tensors = case(name, device)
    y = ours(*tensors)

    def pull_back(dy):
        return torch.autograd.grad(y, tensors[0], dy, retain_graph=True)[0]

    dy = torch.ones_like(y)
    pull_back(dy)
    with pytest.raises(**NO_JVP):
        by_dual_tensor(pull_back, dy)
    assert_refuses_every_tangent(traced(pull_back, [dy]), [dy])


def test_forward_mode_raises_in_compiled_functions(device):
    x = torch.randn(3, 8, device=device)

    def block(x):
        return x + nc.layer_norm(x)

    torch.compiler.reset()
    compiled = torch.compile(block, backend="aot_eager")
    compiled(x)
    with pytest.raises(Exception, match="jvp"):
        by_dual_tensor(compiled, x)
    with pytest.raises(Exception, match="no forward mode"):
        torch.compile(lambda x: torch.func.jvp(block, (x,), (x,)), backend="aot_eager")(x)


def test_forward_mode_raises_in_an_exported_module(device):
    x = torch.randn(3, 8, device=device)
    program = torch.export.export(nct.LayerNorm(8, device=device), (x,)).module()
    with pytest.raises(**NO_JVP):
        torch.func.jvp(lambda x: x + program(x), (x,), (x,))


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
    with pytest.raises(RuntimeError, match="functorch transforms"):
        torch.func.grad(lambda *given: program(*given).sum())(*tensors)
    (gradient,) = torch.autograd.grad(program(*tensors).sum(), tensors[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.square().sum().backward()


def run_python(script):
    here = Path(__file__).parent
    folders = here.parents[1], here.parent / "support", here
    paths = f"import sys; sys.path[:0] = {list(map(str, folders))}\n"
    done = subprocess.run([sys.executable, "-c", paths + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


WITHOUT_EACH_NAME = """
import functools, gc, os, traceback, torch, torch._dynamo, pytest, checks

class Without:
    '''Stands in for a class, less one attribute.'''
    def __init__(self, owner, name):
        vars(self).update(owner=owner, name=name)
    def __call__(self, *arguments):
        return self.owner(*arguments)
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
        if each != "PRESENT" and not each.startswith("__"):
            delattr(private, each)

    import test_torch
    for op in test_torch.CASES:
        ours, expected, tensors = test_torch.case(op, DEVICE)
        for _ in range(2):
            test_torch.assert_trains_alike(ours, expected, tensors)
    if path == NAMES[-1]:
        test_torch.test_a_repeat_call_notices_every_change(DEVICE)
    test_torch.test_autograd_notices_a_write_through_out(DEVICE)
    assert "normcupy._frameworks.torch.eager" not in sys.modules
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


def test_private_names_are_in_one_file_and_all_checked():
    listed = {part for name in private.NAMES for part in name.split(".")}
    listed |= {"_cuda_getCurrentRawStream", "_torchdynamo_disable"}  # one that is set, not read
    for path in Path(private.__file__).parent.rglob("*.py"):
        used = {
            node.attr
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self"
        }
        hidden = {name for name in used if name[0] == "_" and name[1] != "_"} - {"_replace"}
        assert hidden <= (listed if path.name == "private.py" else set()), path.name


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
