"""Trains a small Flax model with Optax, and goes on from its newest checkpoint if it has one.

One process:  python train.py FOLDER
Several:      python train.py FOLDER --coordinator HOST:PORT --processes N --process I
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1 as ocp

from hpcckpt.direct import direct_context

STEPS, SAVE_EVERY, BATCH, WIDTH = 12, 3, 32, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--coordinator")
parser.add_argument("--processes", type=int)
parser.add_argument("--process", type=int)
args = parser.parse_args()
if args.coordinator:
    jax.distributed.initialize(
        args.coordinator, args.processes, args.process, coordinator_bind_address=args.coordinator
    )

model = nn.Sequential([nn.Dense(WIDTH), nn.relu, nn.Dense(WIDTH)])
optimizer = optax.adamw(1e-2)
mesh = Mesh(np.array(jax.devices()), ("fsdp",))


def initial_state():
    params = model.init(jax.random.key(0), jax.numpy.zeros((1, WIDTH)))
    return {"params": params, "optimizer": optimizer.init(params)}


def sharded(leaf):
    sharding = NamedSharding(mesh, PartitionSpec("fsdp") if leaf.ndim else PartitionSpec())
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def train_step(state, step):
    inputs = jax.random.normal(jax.random.key(step), (BATCH, WIDTH))

    def loss_of(params):
        return optax.squared_error(model.apply(params, inputs), jax.numpy.sin(inputs)).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state["params"])
    updates, optimizer_state = optimizer.update(gradients, state["optimizer"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "optimizer": optimizer_state}, loss


abstract_state = jax.tree.map(sharded, jax.eval_shape(initial_state))
shardings = jax.tree.map(lambda leaf: leaf.sharding, abstract_state)
replicated = NamedSharding(mesh, PartitionSpec())
jitted_step = jax.jit(train_step, out_shardings=(shardings, replicated), donate_argnums=0)

# direct_context() is all that hpcckpt adds. The rest is Orbax's.
with (
    direct_context(bytes_in_flight=8 * 2**30),
    ocp.training.Checkpointer(
        args.folder.absolute(),
        save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(SAVE_EVERY),
        preservation_policy=ocp.training.preservation_policies.LatestN(2),
    ) as checkpointer,
):
    if checkpointer.latest:
        done, state = checkpointer.latest.step, checkpointer.load(abstract_state=abstract_state)
    else:
        done, state = 0, jax.jit(initial_state, out_shardings=shardings)()
    for step in range(done + 1, STEPS + 1):
        state, loss = jitted_step(state, step)
        print(f"step {step}: loss {float(loss)}", flush=True)
        checkpointer.save_async(step, state)
