"""normcupy's modules and functions inside an ordinary torch model."""

import torch
from torch import nn

import normcupy as nc
import normcupy.torch as nct


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nct.RMSNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nct.SwiGLU(), nn.Linear(2 * width, width)
        )
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        y, _ = nc.add_rms_norm(self.mlp(self.norm(x)), x, self.weight)
        return y


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model, x = Block(32).to(device), torch.randn(256, 32, device=device)
optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
for _ in range(100):
    loss = (model(x) - x.flip(-1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f} on {device}.")
