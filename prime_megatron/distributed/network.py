"""The network interface through which the other nodes reach this one.

Left alone, gloo listens on whatever the host's name resolves to. On many systems that is a loopback address.
"""

import ipaddress
import os
import socket
from collections.abc import Callable

import psutil

from prime_megatron.errors import RunError


def choose_interface(master: str, exchange: Callable[[str], list[str]]) -> None:
    """Set GLOO_SOCKET_IFNAME and VLLM_HOST_IP, unless the user has. `exchange` returns every rank's argument."""
    address = _address_towards(master)
    # The first node may know itself by a loopback address only. It takes its route to another node.
    elsewhere = [other for other in exchange(address) if not _is_loopback(other)]
    if elsewhere and _is_loopback(address):
        address = _address_towards(elsewhere[0])
    os.environ.setdefault("VLLM_HOST_IP", address)
    if not os.environ.get("GLOO_SOCKET_IFNAME"):
        os.environ["GLOO_SOCKET_IFNAME"] = _interface_of(address)


def _address_towards(host: str) -> str:
    """Find this node's address on the route to `host`. Connecting a datagram socket sends nothing."""
    for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
        except OSError:  # such as an IPv6 address on a node without IPv6
            continue
    raise RunError(f"{socket.gethostname()} has no route to {host}, another node of the job.")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_of(address: str) -> str:
    if _is_loopback(address):
        return socket.if_indextoname(1)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return name
    raise RunError(f"No interface of {socket.gethostname()} has the address {address}; set GLOO_SOCKET_IFNAME.")
