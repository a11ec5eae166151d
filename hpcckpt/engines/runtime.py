"""What a distributed runtime, such as JAX's or PyTorch's, is told when it starts."""

import socket
from typing import NamedTuple


class Rendezvous(NamedTuple):
    """A free port on rank 0's node, at an address that every node has been seen to reach."""

    host: str
    port: int
    own_host: str  # This node's address on the same network.

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class RuntimeSetup(NamedTuple):
    rendezvous: Rendezvous
    needs_collectives: bool  # Without them, a rank connects only to rank 0.
    on_gpus: bool
    devices_per_rank: int
    gpu_backend: str
    gpu_order: tuple[int, ...]


def listen(host: str, port: int = 0) -> socket.socket:
    """Listens on this one IPv4 or IPv6 address, and on no other."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
