"""A throwaway PgBouncer on loopback, from Debian's package."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from harness.ports import free_port, port_of
from harness.postgres import Postgres
from harness.wait import eventually

# The path of the program, or None if it is not installed.
PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")


class PgBouncer:
    """A pooler in front of `server`, for the length of a `with` block.

    `mode` is "session" or "transaction", and `ignored` lists the startup parameters to
    drop. The settings are otherwise the defaults, but that the server connections take
    turns, which shows any reliance on a session.
    """

    def __init__(self, server: Postgres, mode: str, ignored: str = "") -> None:
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        self._users = f'"usher" "{server.password}"\n'
        lines = [
            "[databases]",
            f"* = host=127.0.0.1 port={port_of(server.address)}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {self._port}",
            "unix_socket_dir =",
            "auth_type = scram-sha-256",
            "auth_file = users",
            f"pool_mode = {mode}",
            f"ignore_startup_parameters = {ignored}",
            "server_round_robin = 1",
        ]
        self._settings = "\n".join(lines) + "\n"

    def __enter__(self) -> Self:
        if PGBOUNCER is None:
            raise FileNotFoundError("install Debian's pgbouncer")
        # PgBouncer refuses to run as root.
        user = "postgres" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp())
        shutil.chown(self._folder, user or os.geteuid())
        (self._folder / "users").write_text(self._users)
        (self._folder / "settings").write_text(self._settings)
        command = [PGBOUNCER, "--quiet", "settings"]
        self._process = subprocess.Popen(command, cwd=self._folder, user=user)
        eventually(self._accepts_connections)
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)

    def _accepts_connections(self) -> bool:
        socket.create_connection(("127.0.0.1", self._port)).close()
        return True
