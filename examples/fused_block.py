"""Trains a small conditioned network in torch, with all between its matmuls in fused functions."""

import torch
from torch import nn

import normcupy as nc

WIDTH = 64


@nc.fuse
def add_and_modulate(x, residual, gate, scale, shift):
    """A diffusion transformer's step. The last three have one row for each sample."""
    total = residual + gate * x
    return nc.layer_norm(total) * (1 + scale) + shift, total


@nc.fuse
def capped_swiglu(gate, up, cap):
    return cap * nc.math.tanh(nc.swiglu(gate, up) / cap)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.condition = nn.Linear(1, 3 * WIDTH)
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, residual, time):
        x, residual = add_and_modulate(x, residual, *self.condition(time).chunk(3, -1))
        return self.down(capped_swiglu(self.gate(x), self.up(x), 30.0)), residual


def main():
    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    blocks = nn.ModuleList(Block() for _ in range(2))
    optimizer = torch.optim.Adam(blocks.parameters(), 1e-2)
    inputs, time, losses = torch.randn(8, 16, WIDTH), torch.rand(8, 1, 1), []
    for _ in range(40):
        x = residual = inputs
        for block in blocks:
            x, residual = block(x, residual, time)
        loss = (x - torch.sin(inputs + time)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
