#!/usr/bin/env python3
"""A provider for usher's `hook`, to copy and adapt. docs/providers.md has the protocol.

Its "cloud" is this machine: each worker is a process with a folder under $HOOK_DIR. For a real one, replace the bodies
of the five commands with its calls, and put the launch's id in the machine's name or in a tag. It needs `usher` on the
PATH, or in $HOOK_USHER.

    [[endpoints.groups]]
    name = "cloud"
    provider = "hook"
    start = ["config/hook.py", "start"]
    stop = ["config/hook.py", "stop"]
    list = ["config/hook.py", "list"]
    command = ["usher", "engine", "--listen", "{port}"]
    max_workers = 2
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MACHINES = Path(os.environ.get("HOOK_DIR", "hook-machines"))
CAPACITY = int(os.environ.get("HOOK_CAPACITY", "8"))

Json = dict[str, Any]


def start(launch: Json) -> Json:
    """Has to run `usher` with the launch's `args` and `env`. It need not wait for the worker to get ready."""
    if len(list_machines({})) >= CAPACITY:
        return {"error": "no capacity"}
    machine = MACHINES / launch["id"]
    machine.mkdir(parents=True, mode=0o700)
    # `env` holds the worker's credential, so it stays off the command line.
    with open(os.open(machine / "launch.json", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        json.dump(launch, file)
    return resume(launch)


def stop(launch: Json) -> Json:
    """Has to succeed if there is no such machine. `output` is shown if the worker has failed."""
    suspend(launch)
    log = MACHINES / launch["id"] / "log"
    output = log.read_text(errors="replace")[-4000:] if log.exists() else ""
    shutil.rmtree(log.parent, ignore_errors=True)
    return {"output": output}


def list_machines(_: Json) -> list[Json]:
    """May list other machines too: usher knows its own by their ids."""
    return [{"id": machine.name, "state": state_of(machine)} for machine in MACHINES.glob("*")]


def suspend(launch: Json) -> Json:
    """Only for cold_workers. A real cloud would power the machine off and keep its disk."""
    machine = MACHINES / launch["id"]
    if pid := process_of(machine):
        (machine / "suspended").touch()
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        while process_of(machine):
            time.sleep(0.05)
    return {}


def resume(launch: Json) -> Json:
    machine = MACHINES / launch["id"]
    launch = json.loads((machine / "launch.json").read_text())
    (machine / "suspended").unlink(missing_ok=True)
    command = [os.environ.get("HOOK_USHER", "usher"), *launch["args"]]
    with open(machine / "log", "a") as log:
        env = os.environ | launch["env"]
        subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    return {}


def state_of(machine: Path) -> str:
    if process_of(machine):
        return "running"
    return "stopped" if (machine / "suspended").exists() else "exited"


def process_of(machine: Path) -> int | None:
    """By its arguments, since this script may be killed before it can note a process id."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cmdline").read_bytes().split(b"\0")[1:4] == [b"worker", b"--launch", machine.name.encode()]:
                return int(process.name)
    return None


COMMANDS: dict[str, Callable[[Json], object]] = {
    "start": start,
    "stop": stop,
    "list": list_machines,
    "suspend": suspend,
    "resume": resume,
}

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in COMMANDS:
        sys.exit(f"usage: hook.py {'|'.join(COMMANDS)} < JSON")
    json.dump(COMMANDS[sys.argv[1]](json.load(sys.stdin)), sys.stdout)
