"""A throwaway outbound HTTP proxy that asks for a password, from Debian's package."""

import shutil

from harness.client import connect
from harness.ports import free_address, port_of
from harness.processes import ProcessSet, Server
from harness.wait import eventually

# The path of tinyproxy, or None if it is not installed.
TINYPROXY = shutil.which("tinyproxy")
USER = "worker"
PASSWORD = "the-proxy-password"


class Tinyproxy(Server):
    """A proxy that is listening by the time it is made."""

    def __init__(self, owner: ProcessSet) -> None:
        address = free_address()
        (owner.folder / "tinyproxy.conf").write_text(f"""
            Listen 127.0.0.1
            Port {port_of(address)}
            Timeout 600
            BasicAuth {USER} {PASSWORD}
            LogLevel Connect
        """)
        command = [TINYPROXY, "-d", "-c", "tinyproxy.conf"]
        super().__init__(owner, "tinyproxy", address, command)
        self.start()
        eventually(lambda: connect(address)).close()

    def url_with(self, password: str = PASSWORD) -> str:
        """Returns a value for a variable such as HTTPS_PROXY."""
        return f"http://{USER}:{password}@{self.address}"
