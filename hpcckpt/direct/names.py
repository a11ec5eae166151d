"""Refuses a tree whose leaves could not be told apart, or would leave the checkpoint."""

from collections.abc import Iterable

import jax

from hpcckpt.storage.zarr import key_prefix


def check_distinct(tree: object) -> None:
    """Orbax joins a leaf's keys with dots, so {"a.b": x} and {"a": {"b": y}} would share chunks."""
    paths: dict[str, str] = {}
    for path, _ in jax.tree_util.tree_leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        shown = jax.tree_util.keystr(path)
        if (other := paths.setdefault(key_prefix(name), shown)) != shown:
            raise ValueError(
                f"the leaves {other} and {shown} would both be stored as {name!r}. Rename one."
            )


def check_are_folder_names(names: Iterable[str]) -> None:
    """Without OCDBT a name is a path, which must stay inside and have one spelling."""
    for name in names:
        if {"", ".", ".."} & set(name.split("/")):
            raise ValueError(
                f"the leaf {name!r} cannot be stored as a folder. Rename it, or use OCDBT, as "
                "hpcckpt.direct.pytree_handler does."
            )
