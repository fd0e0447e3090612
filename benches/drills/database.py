"""A throwaway PostgreSQL, for gateways to share."""

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import lasting_port
from wires import Wire

INITDB = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)


@contextlib.contextmanager
def postgres() -> Iterator[tuple[str, Wire]]:
    """Its URL, and the wire which that leads through."""
    # It refuses to run as root.
    user, password, wire = "postgres" if os.geteuid() == 0 else None, secrets.token_hex(), Wire(lasting_port())
    with tempfile.TemporaryDirectory() as folder:

        def run(program: str, *arguments: str) -> None:
            command = [str(Path(str(INITDB)).with_name(program)), *arguments, "-D", "data"]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        shutil.chown(folder, user or os.geteuid())
        Path(folder, "password").write_text(password)
        run("initdb", "-U", "usher", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        run("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {wire.target} -k '' -F")
        try:
            yield f"postgres://usher:{password}@{wire.address}/postgres", wire
        finally:
            run("pg_ctl", "stop", "-m", "immediate")
