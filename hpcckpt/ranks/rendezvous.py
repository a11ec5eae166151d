"""Finds an address of rank 0's node that every other node reaches, by trying them.

A host name proves nothing: Debian maps it to 127.0.1.1, and many sites to a management network.
"""

import contextlib
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from typing import NamedTuple

import psutil
from mpi4py import MPI

from hpcckpt import text
from hpcckpt.engines.runtime import Rendezvous, listen
from hpcckpt.errors import Failure
from hpcckpt.ranks.world import World

_CONNECT_SECONDS = 15.0
_LOOPBACK = "127.0.0.1"
_TOKEN_BYTES = 16


class _Offer(NamedTuple):
    """A port on which rank 0 answers with a token, which tells it apart from other listeners."""

    host: str
    port: int
    token: bytes


def find_rendezvous(world: World, host_suffix: str) -> Rendezvous:
    if world.local_size == world.size:
        host = own_host = _LOOPBACK
    else:
        with contextlib.ExitStack() as listening:
            offers = world.run_on_root(lambda: list(_offers(host_suffix, listening)))
            host, own_host = _first_that_all_reach(world, offers)
    return Rendezvous(host, world.run_on_root(lambda: _free_port(host)), own_host)


def _offers(host_suffix: str, listening: contextlib.ExitStack) -> Iterator[_Offer]:
    for host in _hosts(host_suffix):
        with contextlib.suppress(OSError):  # An IPv6 address is listed before it may be used.
            yield listening.enter_context(_offer(host))


def _hosts(host_suffix: str) -> list[str]:
    """This node's addresses, best first: the site's choice, then the fastest interface's."""
    interfaces = psutil.net_if_stats()
    up = [name for name, interface in interfaces.items() if interface.isup]
    up.sort(key=lambda name: interfaces[name].speed, reverse=True)
    addresses = psutil.net_if_addrs()
    families = (socket.AF_INET, socket.AF_INET6)
    own = [a.address for name in up for a in addresses.get(name, ()) if a.family in families]
    named = set()
    if host_suffix:
        with contextlib.suppress(OSError):
            name = socket.gethostname().partition(".")[0] + host_suffix
            named = {address[0] for *_, address in socket.getaddrinfo(name, None)}
    # A link-local address leads to a node's own service processor, not to other nodes.
    hosts = [host for host in map(ip_address, dict.fromkeys(own)) if not host.is_link_local]
    # Loopback comes last. It serves containers that share one network.
    hosts.sort(key=lambda host: (host.is_loopback, str(host) not in named, host.version))
    return list(map(str, hosts))


@contextlib.contextmanager
def _offer(host: str) -> Iterator[_Offer]:
    token = secrets.token_bytes(_TOKEN_BYTES)

    def answer() -> None:
        while server.fileno() >= 0:
            with contextlib.suppress(OSError), server.accept()[0] as connection:
                connection.sendall(token)

    with listen(host) as server:
        server.settimeout(0.2)
        threading.Thread(target=answer, daemon=True).start()
        yield _Offer(host, server.getsockname()[1], token)


def _first_that_all_reach(world: World, offers: list[_Offer]) -> tuple[str, str]:
    """Returns rank 0's address, and this node's on that network. One rank of each node tries."""
    pool = ThreadPoolExecutor(max(1, len(offers)))  # All at once, so the wait does not add up.
    tries = [pool.submit(_try, offer) for offer in offers if world.is_node_leader]
    pool.shutdown(wait=False)
    complaints = []
    for index, offer in enumerate(offers):
        error = tries[index].exception() if tries else None
        world.barrier()
        if not world.comm.allreduce(error is not None, MPI.LOR):
            return offer.host, world.node_comm.bcast(tries[index].result() if tries else None)
        own = f"{world.node.host} ({error})" if error else ""
        failed = [each for each in world.gather_by_node(own, "".join) if each]
        complaints.append(f"{offer.host} from {text.some(failed, 2)}")

    def refuse() -> tuple[str, str]:  # Only rank 0 has the complaints.
        raise Failure(
            f"the ranks cannot meet: no address of {world.node.host} is reached by TCP from every "
            f"node. Not reached: {'; '.join(complaints)}. Does a firewall stand between them?"
        )

    return world.run_on_root(refuse)


def _try(offer: _Offer) -> str:
    """Connects to the offer, and returns this node's end of the connection."""
    with socket.create_connection((offer.host, offer.port), _CONNECT_SECONDS) as connection:
        if connection.recv(_TOKEN_BYTES, socket.MSG_WAITALL) != offer.token:
            raise OSError("another program answers there")
        own_host: str = connection.getsockname()[0]
        return own_host


def _free_port(host: str) -> int:
    """Asks the kernel, since JAX crashes on a busy port."""
    with listen(host) as probe:
        port: int = probe.getsockname()[1]
        return port
