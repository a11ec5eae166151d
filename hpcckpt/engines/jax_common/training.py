"""What a stand-in training step computes: a chain of matrix products on each device."""

import functools

import jax
import jax.numpy as jnp

# A product must be short beside a step, and on a GPU long beside the launch of its kernel.
_CPU_WIDTH, _GPU_WIDTH = 128, 4096


def work(units: int) -> None:
    """Dispatches one step to each of this rank's devices, and waits as a logged loss would."""
    jax.block_until_ready([_step(weights, units) for weights in _weights()])


@functools.cache
def _weights() -> list[jax.Array]:
    on_cpu = jax.default_backend() == "cpu"
    width, dtype = (_CPU_WIDTH, jnp.float32) if on_cpu else (_GPU_WIDTH, jnp.bfloat16)
    # Large enough that the values never decay to subnormals, which are slow on CPUs.
    weights = jax.random.normal(jax.random.key(0), (width, width), dtype) * (2 / width**0.5)
    return [jax.device_put(weights, device) for device in jax.local_devices()]


# With a constant number of turns, a GPU runs the loop without asking the host after each.
@functools.partial(jax.jit, static_argnums=1)
def _step(weights: jax.Array, units: int) -> jax.Array:
    last: jax.Array = jax.lax.fori_loop(0, units, lambda _, x: jnp.tanh(x @ weights), weights)
    return last
