"""A throwaway PostgreSQL server on loopback, from Debian's package."""

import itertools
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self
from urllib.parse import quote

from harness.ports import free_port

# The path of `initdb`, or None if PostgreSQL is not installed.
INITDB = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)


class Postgres:
    """A server that runs for the length of a `with` block, and is then deleted.

    With `primary`, it is a read-only standby that follows that server.
    """

    def __init__(self, primary: "Postgres | None" = None) -> None:
        self._primary = primary
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        # The password has characters that a URL must escape, to test that usher copes.
        # tests/real/test_gateways.py relies on how it starts.
        self.password: str = f"p@ss/word-{secrets.token_hex(8)}"
        if primary:
            self.password = primary.password
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        self._database_numbers = itertools.count(1)

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp())
        shutil.chown(self._folder, self._user or os.geteuid())
        if self._primary:
            source = ["-h", "127.0.0.1", "-p", str(self._primary._port), "-U", "usher"]
            options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
            self._run("pg_basebackup", "-D", "data", *source, *options)
        else:
            (self._folder / "password").write_text(self.password)
            login = ["-U", "usher", "--pwfile=password", "--auth=scram-sha-256"]
            self._run("initdb", "-D", "data", *login, "--no-sync")
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        if (self._folder / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._folder)

    def start(self) -> None:
        # `-k ''` turns the Unix socket off, and `-F` turns fsync off.
        options = f"-h 127.0.0.1 -p {self._port} -k '' -F"
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", options)

    def stop(self) -> None:
        """Stops the server at once, as a crash would."""
        self._run("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def promote(self) -> None:
        """Makes a standby take writes."""
        self._run("pg_ctl", "promote", "-D", "data")

    def new_database(self, through: str | None = None) -> str:
        """Makes an empty database, and returns its URL.

        `through` is the address of a forwarder, for the URL to name in place of the
        server's own address.
        """
        name = f"db{next(self._database_numbers)}"
        server = ["-h", "127.0.0.1", "-p", str(self._port)]
        self._run("createdb", *server, "-U", "usher", name)
        password = quote(self.password, safe="")
        return f"postgres://usher:{password}@{through or self.address}/{name}"

    def _run(self, program: str, *arguments: str) -> None:
        if INITDB is None:
            raise FileNotFoundError("install Debian's postgresql")
        subprocess.run(
            [INITDB.with_name(program), *arguments],
            cwd=self._folder,
            user=self._user,
            env={"PGPASSWORD": self.password},
            check=True,
            stdout=subprocess.DEVNULL,
        )
