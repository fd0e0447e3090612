"""The processes of one run, and their wall clocks."""

import contextlib
import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
MARK = "DRILL_FOLDER"


class Clock:
    """An offset from the machine's wall clock, which libfaketime reads at every call."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.set(0)

    def set(self, offset: int) -> None:
        draft = self.file.with_suffix(".new")
        draft.write_text(f"{offset:+}\n")
        draft.replace(self.file)
        self.offset = offset

    def environment(self) -> dict[str, str]:
        switches = dict.fromkeys(["FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"], "1")
        # Its mending of timed waits makes them spin.
        switches["FAKETIME_FORCE_MONOTONIC_FIX"] = "0"
        return {"LD_PRELOAD": str(FAKETIME), "FAKETIME_TIMESTAMP_FILE": str(self.file), **switches}


class Service:
    """A process that the drills start, and can start again."""

    def __init__(self, folder: Path, name: str, port: int, *command: str) -> None:
        self.folder, self.name, self.port, self.command = folder, name, port, command
        self.clock = Clock(folder / f"{name}.clock")
        self.start()

    def start(self) -> None:
        # A caller's USHER_STATE or proxy would lead away from this run.
        environment = {"PATH": os.environ["PATH"], MARK: str(self.folder), **self.clock.environment()}
        with open(self.folder / f"{self.name}.log", "ab") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=environment, stdout=log, stderr=log, process_group=0
            )

    def has_ended(self) -> bool:
        if self.process.poll() is None:
            return False
        # libfaketime leaves these after a kill, and they would fail the next process that gets this id.
        for name in ["faketime_shm", "sem.faketime_sem"]:
            Path(f"/dev/shm/{name}_{self.process.pid}").unlink(missing_ok=True)
        return True


@dataclass
class Found:
    pid: int
    parent: int
    words: list[str]


def census(folder: Path) -> list[Found]:
    """All that descend from this run's services, whoever has adopted them since."""
    found, mark = [], f"{MARK}={folder}".encode()
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (entry / "environ").read_bytes().split(b"\0"):
                parent = int((entry / "stat").read_text().rsplit(") ", 1)[1].split()[1])
                found.append(Found(int(entry.name), parent, (entry / "cmdline").read_text().split("\0")[:-1]))
    return found


def send(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
