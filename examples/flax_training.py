"""normcupy's functions inside a Flax model, under jit and grad."""

import flax.linen as nn
import jax

import normcupy as nc


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        weight = self.param("weight", nn.initializers.zeros, (width,))
        hidden = nn.Dense(4 * width)(nc.rms_norm(x, weight, weight_offset=1))
        return x + nn.Dense(width)(nc.geglu(hidden))


model, x = Block(), jax.random.normal(jax.random.key(0), (256, 32))
parameters, losses = model.init(jax.random.key(1), x), []


@jax.jit
def step(parameters):
    loss, gradients = jax.value_and_grad(lambda p: ((model.apply(p, x) - x[:, ::-1]) ** 2).mean())(
        parameters
    )
    return loss, jax.tree.map(lambda p, g: p - g, parameters, gradients)


for _ in range(200):
    loss, parameters = step(parameters)
    losses.append(float(loss))
print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f} on {jax.default_backend()}.")
