"""Reads what Linux knows about running processes, mostly from /proc."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# Linux's CPUCLOCK_SCHED, the kind of CPU clock that counts user and system time.
_SCHEDULER_CLOCK = 2
# Two states of a socket, as /proc/net/tcp writes them.
_ESTABLISHED = "01"
_LISTENING = "0A"


@dataclass
class ProcessInfo:
    """A running process, which need not be a child of this script."""

    pid: int
    parent_pid: int
    # The command line, starting with the program.
    arguments: list[str]

    @property
    def launch_id(self) -> str | None:
        """The id that a gateway gave this sidecar on starting it, or else None."""
        if self.arguments[1:3] == ["worker", "--launch"]:
            return self.arguments[3]
        return None


def processes_with_variable(name: str, value: str) -> list[ProcessInfo]:
    """Returns the running processes that have this variable in their environment."""
    entry = f"{name}={value}".encode()
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        # A process may end while it is being read, or belong to another user.
        with contextlib.suppress(OSError):
            if entry in (folder / "environ").read_bytes().split(b"\0"):
                # The line reads "PID (NAME) STATE PARENT ...", and NAME is any text.
                after_name = (folder / "stat").read_text().rsplit(") ", 1)[1]
                parent_pid = int(after_name.split()[1])
                arguments = (folder / "cmdline").read_text().split("\0")[:-1]
                found.append(ProcessInfo(int(folder.name), parent_pid, arguments))
    return found


def process_tree(pid: int) -> list[int]:
    """Returns `pid`, followed by the ids of all its descendants."""
    tree = [pid]
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            tree += process_tree(int(child))
    return tree


def cpu_seconds(pid: int) -> float:
    """Returns the user and system time of all a process's threads, to a nanosecond."""
    # This is how clock_getcpuclockid(3), which Python lacks, makes a clock's id.
    clock_id = (~pid << 3) | _SCHEDULER_CLOCK
    return time.clock_gettime(clock_id)


def resident_megabytes(pid: int) -> float:
    return _status_megabytes(pid, "VmRSS:")


def peak_resident_megabytes(pid: int) -> float:
    return _status_megabytes(pid, "VmHWM:")


def _status_megabytes(pid: int, field: str) -> float:
    """Raises IndexError for a process that has exited but is not reaped yet."""
    status = Path(f"/proc/{pid}/status").read_text()
    kibibytes = int(status.split(field)[1].split()[0])
    return kibibytes * 1024 / 1e6


def descriptor_count(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def listening_ports(pid: int) -> set[int]:
    """Returns the TCP ports on which a process listens."""
    return {own for own, _, state in _tcp_sockets(pid) if state == _LISTENING}


def peer_ports(pid: int) -> set[int]:
    """Returns the port at the other end of each of a process's TCP connections."""
    return {peer for _, peer, state in _tcp_sockets(pid) if state == _ESTABLISHED}


def _tcp_sockets(pid: int) -> Iterator[tuple[int, int, str]]:
    """Yields the own port, the peer's port and the state of a process's TCP sockets."""
    open_files = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        # A descriptor may be closed between being listed and being read.
        with contextlib.suppress(FileNotFoundError):
            open_files.add(os.readlink(descriptor))
    # These tables have every socket of the process's network namespace.
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, own, peer, state, _, _, _, _, _, inode, *_ = line.split()
            if f"socket:[{inode}]" in open_files:
                yield int(own[-4:], 16), int(peer[-4:], 16), state


def thread_count(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/task"))
