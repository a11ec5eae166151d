"""Options that several engines have. One flag sets each for all of them."""

from typing import Annotated

from hpcckpt.engines.spec import EngineSpec, Options
from hpcckpt.parsing.keys import switch
from hpcckpt.workload.layout import Layout

AsyncSave = Annotated[bool, switch("Save in the background.", "async_checkpointing")]


class ReplicaAwareSpec(EngineSpec, frozen=True, kw_only=True):
    """An engine that can share the writing of a shard among the ranks that hold a copy of it."""

    replica_parallel: Annotated[
        bool, switch("Replicas share the writing.", "checkpoint_save_use_replica_parallel")
    ] = False

    @property
    def replicas_share_writing(self) -> bool:
        return self.replica_parallel

    def writing_devices(self, written: Layout) -> int:
        return written.shards * (written.replicas if self.replica_parallel else 1)

    def writing_ranks(self, written: Layout) -> int:
        return -(-self.writing_devices(written) // written.devices_per_rank)

    def notes(self, written: Layout, reading: Layout) -> list[str]:
        if self.replica_parallel and written.replicas == 1:
            return ["--replica-parallel has no effect with one replica. Add --replicas 2 or more."]
        return []

    def sweep(self, written: Layout) -> list[Options]:
        return [{"replica_parallel": not self.replica_parallel}] if written.replicas > 1 else []
