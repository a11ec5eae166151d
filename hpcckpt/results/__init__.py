"""Judges what the ranks recorded. It runs anywhere, with no MPI, JAX or scheduler."""

import os

# Login nodes cap a user's threads, and NumPy would start one for every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
