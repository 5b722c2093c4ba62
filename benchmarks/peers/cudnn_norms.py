"""RMSNorm and LayerNorm by cuDNN's graph API, with every plan that its heuristics offer."""

import functools

import cudnn
import torch

from benchmarks.suites.ops import EPS, OPS

HEURISTICS = [cudnn.heur_mode.A, cudnn.heur_mode.B, cudnn.heur_mode.FALLBACK]
AGREEMENT = 1e-2


@functools.cache
def handle():
    """On the worker's one stream, where CUDA graphs are captured too."""
    made = cudnn.create_handle()
    cudnn.set_stream(handle=made, stream=torch.cuda.current_stream().cuda_stream)
    return made


def operands(case, backward):
    """The inputs by cuDNN's names for them, in its four axes, and what the results are like."""
    x, *parameters = (tensor.view(-1, case.sizes[-1], 1, 1) for tensor in case.tensors())
    centered = case.op == "layer"
    eps = 1e-5 if centered else EPS
    if not backward:
        inputs = dict(zip(("input", "scale", "bias"), (x, *parameters), strict=False))
        return inputs | {"epsilon": torch.full((1, 1, 1, 1), eps)}, [x]
    variance, mean = torch.var_mean(x.float(), 1, correction=0, keepdim=True)
    inputs = {"input": x, "scale": parameters[0], "grad": torch.randn_like(x)}
    if centered:
        inputs["mean"] = mean
    inputs["inv_variance"] = (variance + (0 if centered else mean**2) + eps).rsqrt()
    return inputs, [x, *parameters]


def expected(case, inputs):
    """torch's own y or dx, in float32."""
    x, weight = inputs["input"].flatten(1).float(), inputs["scale"].flatten().float()
    bias = inputs["bias"].flatten().float() if "bias" in inputs else torch.zeros_like(weight)
    y = OPS[case.op].torch(x.requires_grad_(), weight, *[bias] * (case.op == "layer"))
    if "grad" not in inputs:
        return y.detach()
    return torch.autograd.grad(y, x, inputs["grad"].flatten(1).float())[0]


class Norm:
    """One pass of one case, as a cuDNN graph."""

    def __init__(self, case, backward):
        self.case, self.backward = case, backward
        inputs, like = operands(case, backward)
        float32 = cudnn.data_type.FLOAT
        self.graph = graph = cudnn.pygraph(
            intermediate_data_type=float32, compute_data_type=float32, handle=handle()
        )
        self.inputs = {name: graph.tensor_like(tensor) for name, tensor in inputs.items()}
        if not backward:  # as ours does with no gradient to give, it saves no statistics
            settings = {"norm_forward_phase": cudnn.norm_forward_phase.INFERENCE}
        else:
            settings = {"has_dbias": False} if case.op == "rms" else {}
        node = getattr(graph, f"{case.op}norm{'_backward' * backward}")
        self.outputs = node(**self.inputs, **settings)[: len(like)]
        for output in self.outputs:
            output.set_output(True).set_data_type(like[0].dtype)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans(HEURISTICS)
        graph.check_support()

    def run(self, plan, inputs, like):
        results = [torch.empty_like(tensor) for tensor in like]
        size = self.graph.get_workspace_size_plan_at_index(plan)
        workspace = torch.empty(max(size, 1), dtype=torch.uint8, device="cuda")
        buffers = {self.inputs[name]: tensor for name, tensor in inputs.items()}
        buffers |= dict(zip(self.outputs, results, strict=True))
        self.graph.execute_plan_at_index(buffers, workspace, plan, handle=handle())
        return results

    def make_call(self, plan):
        return functools.partial(self.run, plan, *operands(self.case, self.backward))

    def working_plans(self):
        inputs, like = operands(self.case, self.backward)
        right, seen = expected(self.case, inputs), set()
        for plan in range(self.graph.get_execution_plan_count()):
            try:
                # The heuristics name some plans twice.
                if (name := self.graph.get_plan_name_at_index(plan)) in seen:
                    continue
                seen.add(name)
                self.graph.build_plan_at_index(plan)
            except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
                continue
            found = self.run(plan, inputs, like)[0].flatten(1)
            if (found - right).norm() < AGREEMENT * right.norm():
                yield plan


def candidates(case, backward):
    norm = Norm(case, backward)
    plans = list(norm.working_plans())
    if not plans:
        raise RuntimeError("no plan gives torch's result")
    return [functools.partial(norm.make_call, plan) for plan in plans]
