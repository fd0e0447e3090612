"""Starts processes with a log file each, and makes sure that none is left behind."""

import contextlib
import itertools
import os
import resource
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from harness.ports import port_of
from harness.procfs import ProcessInfo, processes_with_variable
from harness.wait import eventually

# Each process of a set inherits this variable, whose value is unique to the set. It
# identifies a descendant even after its parent has died, such as a launched worker.
MARKER_VARIABLE = "HARNESS_PROCESS_SET"
# The number of lines that are shown from the end of each log after a failure.
LOG_TAIL_LINES = 10

Environment = Mapping[str, str]


class Process(subprocess.Popen[bytes]):
    """A process in its own process group, which a `with` block kills at its end.

    Its standard output and standard error are appended to the file `log`.
    """

    def __init__(
        self, command: Sequence[object], folder: Path, log: Path, env: Environment
    ) -> None:
        self.log = log
        with log.open("ab") as output:
            super().__init__(
                [str(word) for word in command],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )

    def __exit__(self, *_: object) -> None:
        self.kill_group()

    def kill_group(self) -> None:
        """Kills the process and the rest of its group, and waits for it to end."""
        # Once the process has been reaped, its id may belong to a stranger.
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait()


class ProcessSet(contextlib.ExitStack):
    """Processes that share a working folder and end together, with all descendants.

    Without `folder`, the set uses a temporary one. That takes the logs with it, so an
    exception that leaves the `with` block prints their ends first. `env` replaces this
    script's environment for all the processes. Making a set also raises this script's
    limit on open files.
    """

    def __init__(
        self, folder: Path | None = None, env: Environment = os.environ
    ) -> None:
        super().__init__()
        _raise_open_file_limit()
        if folder is None:
            folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            self.push(self._print_logs_after_error)
        self.folder = folder
        self._marker = secrets.token_hex(8)
        self._env = {**env, MARKER_VARIABLE: self._marker}
        self._log_numbers = itertools.count()
        self.callback(self._kill_descendants)

    def __enter__(self) -> Self:
        return self

    def start(
        self,
        *command: object,
        log: Path | None = None,
        env: Environment | None = None,
        folder: Path | None = None,
    ) -> Process:
        """Starts a process. `env` adds variables, and `folder` replaces the set's."""
        log = log or self.new_log(Path(str(command[0])).name)
        variables = {**self._env, **(env or {})}
        process = Process(command, folder or self.folder, log, variables)
        return self.enter_context(process)

    def new_log(self, name: str) -> Path:
        """Returns an unused path for a log, such as `03-sidecar.log`."""
        return self.folder / f"{next(self._log_numbers):02}-{name}.log"

    def running(self) -> list[ProcessInfo]:
        """Returns the set's running processes and all their descendants."""
        return processes_with_variable(MARKER_VARIABLE, self._marker)

    def _kill_descendants(self) -> None:
        def kill_and_check_none_was_left() -> bool:
            left = self.running()
            for process in left:
                send_signal(process.pid, signal.SIGKILL)
            return not left

        # A process may fork between being listed and being killed, so this repeats.
        eventually(kill_and_check_none_was_left)

    def _print_logs_after_error(
        self, _kind: object, error: BaseException | None, _traceback: object
    ) -> None:
        if isinstance(error, Exception):
            for title, text in log_tails(self.folder):
                print(f"--- {title}\n{text}", file=sys.stderr)


class Server:
    """A command that listens on a fixed loopback address, and can be started again.

    Making one does not start it. Every start appends to the same log.
    """

    # The process of the latest start.
    process: Process

    def __init__(
        self, owner: ProcessSet, name: str, address: str, command: Sequence[object]
    ) -> None:
        self.owner = owner
        self.name = name
        self.address = address
        self.url = f"http://{address}"
        self.port = port_of(address)
        self.command = command
        # Variables to add to the owner's environment at each start.
        self.env: Environment = {}
        self.log = owner.new_log(name)

    def start(self) -> Self:
        """Starts the process, and returns without waiting for it to listen."""
        self.process = self.owner.start(*self.command, log=self.log, env=self.env)
        return self


def send_signal(pid: int, number: signal.Signals) -> None:
    """Sends a signal to a process, unless the process has already gone."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def log_tails(folder: Path) -> list[tuple[str, str]]:
    """Returns a title and the last lines for each log under the folder."""
    tails = []
    for log in sorted(folder.rglob("*.log")):
        lines = log.read_text(errors="replace").splitlines()
        tails.append(
            (f"end of {log.relative_to(folder)}", "\n".join(lines[-LOG_TAIL_LINES:]))
        )
    return tails


def _raise_open_file_limit() -> None:
    """Lifts the soft limit to the hard one, since some runs hold 10,000 connections."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
