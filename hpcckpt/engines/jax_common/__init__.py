"""What the engines that hold their state in JAX have in common. It is no engine itself."""

import os

from hpcckpt.engines.spec import Package

JAX_RUNTIME = f"{__name__}.runtime"
ORBAX_PACKAGES = (
    Package("jax", "jax"),
    Package("jaxlib", "jaxlib"),
    Package("orbax.checkpoint", "orbax-checkpoint"),
    Package("tensorstore", "tensorstore"),
)

# Orbax reads this as it is imported, and every rank of a node would want the same port.
os.environ.pop("ENABLE_ORBAX_PROMETHEUS_TELEMETRY", None)
