"""Subclasses the tree handler that all of Orbax's APIs end in, to write plain arrays itself."""

import asyncio
import copy
import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint._src.metadata.tree import InternalTreeMetadata
from orbax.checkpoint._src.serialization.types import DefaultSerializationStatusCallback
from orbax.checkpoint._src.tree.utils import is_empty_or_leaf

from hpcckpt.direct import catalogue, commit
from hpcckpt.direct.chunking import SaveSettings
from hpcckpt.direct.metadata import TREE_METADATA, CheckedMetadataManager
from hpcckpt.direct.options import DirectOptions
from hpcckpt.direct.save_plan import USUAL_ARGUMENTS, KeyPath, SavePlan, plan_for
from hpcckpt.direct.saving import Save
from hpcckpt.direct.stores import OwnStore
from hpcckpt.direct.type_handlers import DirectArrayHandler, is_local, listing_on_primary_only
from hpcckpt.storage.stages import Stage
from hpcckpt.storage.transfer import Transfer

_Planned = tuple[SavePlan, list[tuple[KeyPath, Any]], list[Any], Any]  # And the tree.


def all_processes() -> ocp.options.MultiprocessingOptions:
    """Naming the processes makes Orbax meet at JAX's coordinator, and not in a collective."""
    return ocp.options.MultiprocessingOptions(active_processes=set(range(jax.process_count())))


class DirectTreeHandler(ocp.BasePyTreeCheckpointHandler):  # type: ignore[misc]
    """Copies a stock handler, with all its options. Its type handlers must be wrapped already."""

    def __init__(self, stock: Any, arrays: object, options: DirectOptions) -> None:
        self.__dict__ = dict(vars(stock))
        self.arrays, self.options = arrays, options
        self._array_metadata_store = None
        self._metadata_manager = CheckedMetadataManager(stock._metadata_manager, options.on_stage)
        self._checked: _Planned | None = None
        commit.make_durable()

    @property
    def save_limit(self) -> int:
        return self.options.limit(
            self._save_concurrent_bytes, self._save_device_host_concurrent_bytes
        )

    def check(self, args: Any) -> None:
        """Plans the next save now, so that a tree is refused before Orbax makes a folder for it."""
        self._checked = self._plan(args)

    def _plan(self, args: Any) -> _Planned:
        structure: Any
        flat, structure = jax.tree.flatten_with_path(args.item, is_leaf=is_empty_or_leaf)
        given = args.save_args
        leaf_args = [None] * len(flat) if given is None else structure.flatten_up_to(given)
        rules = SaveSettings(
            self.options.checksums,
            self.options.replica_parallel,
            self.save_limit,
            self._save_concurrent_bytes or 0,
            args.ocdbt_target_data_file_size or 0,
        )
        is_rich = self._pytree_metadata_options.support_rich_types
        plan = plan_for(flat, leaf_args, rules, args.custom_metadata, is_rich and str(structure))
        return plan, flat, leaf_args, structure

    async def async_save(self, directory: Any, args: Any) -> Any:
        plan, flat, leaf_args, structure = self._checked or self._plan(args)
        self._checked = None
        if plan.has_ours and (reason := self._why_stock_must_write(directory, args)):
            _say_once(f"hpcckpt.direct leaves the writing of arrays to stock Orbax: {reason}.")
        elif plan.has_ours:
            # The metadata is made in the background, while the script may change these two.
            values, custom = [value for _, value in flat], copy.deepcopy(args.custom_metadata)
            for number in plan.empty_nodes:
                values[number] = jax.tree.map(lambda leaf: leaf, values[number])
            others: list[ocp.future.Future] = []
            if plan.others:
                item = _Pruned.of(flat[number] for number in plan.others)
                of_item = _Pruned.of((flat[n][0], leaf_args[n]) for n in plan.others)
                pruned = dataclasses.replace(args, item=item, save_args=of_item)
                with listing_on_primary_only():
                    others = await super().async_save(directory, pruned)
            describe = functools.partial(self._describe, directory, structure, leaf_args, custom)
            return await self._save_ours(Path(directory), plan, values, others, describe)
        return await super().async_save(directory, args)

    def _why_stock_must_write(self, directory: object, args: Any) -> str | None:
        if not (isinstance(self.arrays, DirectArrayHandler) and self.arrays.is_plain):
            return "jax.Array has a handler of the script's own"
        stock = self.arrays.stock
        has_callback = type(stock._callback) is not DefaultSerializationStatusCallback
        tunes_replicas = self.options.replica_parallel and (
            stock._min_slice_bytes_for_replica_parallel
            or stock._max_replicas_for_replica_parallel
            or stock._enable_replica_parallel_separate_folder
        )
        reasons = {
            "the folder is not on a mounted file system": not is_local(directory),
            "use_ocdbt or use_zarr3 is off": not (self._use_ocdbt and self._use_zarr3),
            "use_compression is on": self._compression_spec.zarr3_codec(),
            "this is a partial save": args.partial_save_mode,
            "no process is primary": self._primary_host is None or stock._replica_id != 0,
            "the replicas' shares are set": tunes_replicas or stock._balance_arrays_across_replicas,
            "a callback orders the transfers": has_callback or self._is_prioritized_key_fn,
            "arrays are to be copied on the device": self._copy_device_arrays_for_async_transfer,
            "enable_pinned_host_transfer is off": (
                jax.default_backend() == "gpu" and not self._enable_pinned_host_transfer
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    async def _save_ours(
        self,
        folder: Path,
        plan: SavePlan,
        values: list[Any],
        others: list[ocp.future.Future],
        describe: Callable[[list[Any]], bytes],
    ) -> list[ocp.future.Future]:
        options, is_primary = self.options, ocp.multihost.is_primary_host(self._primary_host)
        transfer = Transfer(options.io, options.on_stage)
        store = OwnStore(folder, jax.process_index(), options.checksums, plan.rules.most_file_bytes)
        save = Save(plan, values, store, transfer)

        def write_arrays() -> None:
            options.on_stage(Stage.CREATE)
            save.write_rest()
            store.finish(plan.headers if is_primary else {}, plan.fingerprint, transfer)
            options.on_transfer(transfer)
            options.on_stage(Stage.WAIT)

        def write_metadata(leaves: list[Any]) -> None:
            plan.tree_metadata = plan.tree_metadata or describe(leaves)
            leaves.clear()  # The script may want their memory back.
            (folder / catalogue.FILE).write_bytes(plan.catalogue)
            for future in others:  # They write these two files as well, for their own leaves.
                future.result()
            (folder / TREE_METADATA).write_bytes(plan.tree_metadata)
            if self.arrays.stock._enable_write_sharding_file:  # type: ignore[attr-defined]
                file = folder / "_sharding"
                of_others = json.loads(file.read_bytes()) if file.exists() else {}
                file.write_text(json.dumps(of_others | plan.shardings))

        if save.must_write_early:
            await asyncio.to_thread(_once_the_folder_exists(save.write_early).result)
        save.copy_rest()
        futures = [_once_the_folder_exists(write_arrays)]
        if is_primary:
            futures.append(_once_the_folder_exists(functools.partial(write_metadata, values)))
        return [*futures, *others]

    def _describe(
        self, directory: object, structure: Any, args: list[Any], custom: object, leaves: list[Any]
    ) -> bytes:
        """The whole tree's _METADATA, as Orbax makes it."""
        given = [arg if isinstance(arg, ocp.SaveArgs) else USUAL_ARGUMENTS for arg in args]
        metadata = InternalTreeMetadata.build(
            self._get_param_infos(structure.unflatten(leaves), directory),
            save_args=structure.unflatten(given),
            use_ocdbt=True,
            use_zarr3=True,
            custom_metadata=custom,
            pytree_metadata_options=self._pytree_metadata_options,
        )
        return json.dumps(metadata.to_json()).encode()


@jax.tree_util.register_pytree_with_keys_class
class _Pruned:
    """Some leaves of a tree, at their original paths, by which Orbax names them."""

    def __init__(self, children: Iterable[tuple[Any, Any]] = ()) -> None:
        self.children = dict(children)

    @classmethod
    def of(cls, leaves: Iterable[tuple[KeyPath, object]]) -> "_Pruned":
        root = cls()
        for (*parents, last), leaf in leaves:
            node = root
            for key in parents:
                node = node.children.setdefault(key, cls())
            node.children[last] = leaf
        return root

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        return list(self.children.items()), tuple(self.children)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Any, ...], children: Iterable[object]) -> "_Pruned":
        return cls(zip(keys, children, strict=True))


def _once_the_folder_exists(work: Callable[[], None]) -> ocp.future.Future:
    """Starts the work on a thread of its own."""

    async def run() -> None:
        work()

    return ocp.future.CommitFutureAwaitingContractedSignals(run(), name="hpcckpt_direct")


@functools.cache
def _say_once(message: str) -> None:
    logging.getLogger("hpcckpt.direct").warning(message)
