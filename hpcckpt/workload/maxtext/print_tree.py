"""Prints the arrays of the checkpoint that MaxText saves with these KEY=VALUE words, as JSON.

It is a script for an interpreter that has MaxText, and imports nothing of hpcckpt's. MaxText traces
its own training state, so no array is allocated.
"""

import json
import sys
from importlib import import_module
from typing import Any


def saved_tree(words: list[str]) -> Any:
    trainer = import_module("maxtext.trainers.pre_train.train_compile")
    config = trainer.pyconfig.initialize(["", *words])
    trainer.jax.config.update("jax_default_prng_impl", getattr(config, "prng_impl", "unsafe_rbg"))
    mesh = trainer.maxtext_utils.get_mesh_from_config(config)
    state = trainer.get_shaped_inputs(mesh, config)[0][0]
    return trainer.train_state_nnx.to_checkpoint_dict(state)


def arrays_of(tree: Any) -> dict[str, tuple[str, tuple[int, ...]]]:
    jax = import_module("jax")
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        stored = jax.eval_shape(jax.random.key_data, leaf) if is_key else leaf
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        arrays[name] = (stored.dtype.name, stored.shape)
    return arrays


if __name__ == "__main__":
    try:
        print(json.dumps(arrays_of(saved_tree(sys.argv[1:]))))
    except (Exception, SystemExit) as error:  # MaxText exits while it handles a bad key.
        reason = error.__context__ if isinstance(error, SystemExit) else error
        sys.exit(" ".join(f"{type(reason).__name__}: {reason}".split()))
