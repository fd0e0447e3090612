"""A PostgreSQL server of the test's own, from Debian's package."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from common import free_address

PASSWORD = "p@ss/word"


class Postgres:
    def __init__(self):
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or pytest.skip("PostgreSQL is not installed")
        self.programs, self.folder = found[-1].parent, Path(tempfile.mkdtemp())
        # It refuses to run as root.
        self.user = "postgres" if os.geteuid() == 0 else None
        shutil.chown(self.folder, self.user or os.geteuid())
        self.port, self.databases = free_address().rsplit(":", 1)[1], 0
        (self.folder / "password").write_text(PASSWORD)
        self.run("initdb", "-D", "data", "-U", "usher", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        self.start()

    def run(self, program, *arguments):
        command, env = [self.programs / program, *arguments], {"PGPASSWORD": PASSWORD}
        subprocess.run(command, cwd=self.folder, user=self.user, env=env, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self.run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", f"-h 127.0.0.1 -p {self.port} -k ''")

    def stop(self):
        self.run("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def new_database(self):
        self.databases += 1
        self.run("createdb", "-h", "127.0.0.1", "-p", self.port, "-U", "usher", f"db{self.databases}")
        return f"postgres://usher:p%40ss%2Fword@127.0.0.1:{self.port}/db{self.databases}"

    def remove(self):
        if (self.folder / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)
