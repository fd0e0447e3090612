"""Network namespaces, and a network of them in which one host is behind NAT.

The namespaces have no names and no link to this machine's own network. Each one ends
with the last process that uses it, so even a killed test leaves nothing behind.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator

_CLONE_NEWNET = 0x40000000
_THIS_THREADS_NAMESPACE = "/proc/thread-self/ns/net"
# Python has `unshare` and `setns` only from version 3.12.
_libc = ctypes.CDLL(None, use_errno=True)


class Namespace:
    """A host with a network stack of its own, which at first has only loopback."""

    def __init__(self, owner: contextlib.ExitStack) -> None:
        with _returning_to_this_namespace():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._descriptor = os.open(_THIS_THREADS_NAMESPACE, os.O_RDONLY)
        owner.callback(os.close, self._descriptor)
        self.run("ip link set lo up")

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread to the host, with the sockets and processes it makes."""
        with _returning_to_this_namespace():
            _check(_libc.setns(self._descriptor, _CLONE_NEWNET))
            yield

    def run(self, script: str) -> None:
        """Runs shell commands on the host, and raises an exception if one fails."""
        with self.entered():
            subprocess.run(["sh", "-ec", script], check=True)

    def connect(self, interface: str, other: "Namespace", its_interface: str) -> None:
        """Lays a cable from a new interface of this host to one of another."""
        path = f"/proc/{os.getpid()}/fd/{other._descriptor}"
        peer = f"peer name {its_interface} netns {path}"
        self.run(f"ip link add {interface} up type veth {peer}")
        other.run(f"ip link set {its_interface} up")


class NatNetwork:
    """Three hosts in a row: `server`, a `router` that does NAT, and `home` behind it.

    `home` can connect to `server`, which sees only the router's address. The router
    lets no connection in.
    """

    # This network is reserved for documentation, and stands for the internet.
    SERVER_IP = "203.0.113.1"

    def __init__(self, owner: contextlib.ExitStack) -> None:
        self.server = Namespace(owner)
        self.router = Namespace(owner)
        self.home = Namespace(owner)
        self.router.connect("wan", self.server, "eth0")
        self.router.connect("lan", self.home, "eth0")
        self.server.run(f"ip address add {self.SERVER_IP}/24 dev eth0")
        self.router.run("""
            ip address add 192.168.1.1/24 dev lan
            echo 1 >/proc/sys/net/ipv4/ip_forward
            nft 'table ip router {
                chain postrouting {
                    type nat hook postrouting priority srcnat
                    oifname wan masquerade
                }
                chain input { type filter hook input priority filter; policy drop; }
                chain forward {
                    type filter hook forward priority filter; policy drop
                    jump cut
                    iifname lan accept
                    ct state established,related accept
                }
                chain cut {}
            }'
        """)
        self._host_number = 1
        self.change_addresses()

    def change_addresses(self) -> None:
        """Gives the router a new `public_ip`, and the home host a new `home_ip`."""
        self._host_number += 1
        self.public_ip = f"203.0.113.{self._host_number}"
        self.home_ip = f"192.168.1.{self._host_number}"
        self.router.run(f"""
            ip -4 address flush dev wan
            ip address add {self.public_ip}/24 dev wan
        """)
        self.home.run(f"""
            ip -4 address flush dev eth0
            ip address add {self.home_ip}/24 dev eth0
            ip route add default via 192.168.1.1
        """)

    def cut(self) -> None:
        """Makes the router drop every packet, and tell neither side."""
        self.router.run("nft add rule ip router cut drop")

    def restore(self) -> None:
        self.router.run("nft flush chain ip router cut")


def why_nat_is_unavailable() -> str | None:
    """Returns what keeps this machine from making a NatNetwork, or None."""
    if not (shutil.which("ip") and shutil.which("nft")):
        return "iproute2 or nftables is not installed"
    try:
        with contextlib.ExitStack() as owner:
            Namespace(owner)
    except OSError as error:
        return f"no network namespace can be made: {error}"
    return None


@contextlib.contextmanager
def _returning_to_this_namespace() -> Iterator[None]:
    with open(_THIS_THREADS_NAMESPACE, "rb") as original:
        try:
            yield
        finally:
            _check(_libc.setns(original.fileno(), _CLONE_NEWNET))


def _check(result: int) -> None:
    """Raises OSError if a call to libc has failed."""
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
