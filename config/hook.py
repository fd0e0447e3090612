#!/usr/bin/env python3
"""An example of usher's `hook` provider, to copy and adapt.

usher runs this script with a command (start, stop, list, suspend or resume) as its
argument, and one line of JSON on standard input. docs/providers.md has the protocol. A
launch is one worker that usher has ordered. The JSON has all its details for `start`,
nothing for `list`, and its `id` for the other commands.

The "cloud" here is this machine: each worker is a process, with a folder under
$HOOK_DIR. The script needs `usher` on the PATH, or its path in $HOOK_USHER. For a real
cloud, replace the bodies of the five commands with calls to its API, and put the
launch's id in the machine's name or in a tag. In this config, the key `command` is the
engine that each worker runs:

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

# This folder has a subfolder for each machine, named by the id of its launch.
MACHINES = Path(os.environ.get("HOOK_DIR", "hook-machines"))
# The cloud has room for this many machines, whether they run or not.
CAPACITY = int(os.environ.get("HOOK_CAPACITY", "8"))
# usher gets this much of the end of a stopped worker's log. The cause of a failure may
# lie thousands of lines above the last one.
OUTPUT_CHARACTERS = 1_000_000

Json = dict[str, Any]


def start(launch: Json) -> Json:
    """Makes a machine that runs `usher` with the launch's `args` and `env`.

    It does not have to wait until the worker is ready.
    """
    if len(list_machines({})) >= CAPACITY:
        return {"error": "no capacity"}
    machine = MACHINES / launch["id"]
    machine.mkdir(parents=True, mode=0o700)
    # `env` holds the token with which the worker joins, so it goes in a private file
    # and not on a command line.
    launch_file = machine / "launch.json"
    launch_file.touch(mode=0o600)
    launch_file.write_text(json.dumps(launch))
    return resume(launch)


def stop(launch: Json) -> Json:
    """Removes a machine, and also succeeds if there is no such machine.

    The answer's `output` is the end of the log, which usher shows if the worker failed.
    """
    suspend(launch)
    machine = MACHINES / launch["id"]
    log = machine / "log"
    output = log.read_text(errors="replace") if log.exists() else ""
    shutil.rmtree(machine, ignore_errors=True)
    return {"output": output[-OUTPUT_CHARACTERS:]}


def list_machines(_: Json) -> list[Json]:
    """Lists the machines. The list may include some that usher did not start."""
    return [
        {"id": machine.name, "state": state_of(machine)}
        for machine in MACHINES.glob("*")
    ]


def suspend(launch: Json) -> Json:
    """Stops a machine but keeps it. A real cloud would power it off and keep its disk.

    usher calls this command and `resume` only if the config sets `cold_workers`, the
    fewest workers to keep, whether running or suspended.
    """
    machine = MACHINES / launch["id"]
    if pid := pid_of(machine):
        (machine / "suspended").touch()
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        while pid_of(machine):
            time.sleep(0.05)
    return {}


def resume(launch: Json) -> Json:
    """Runs a machine's worker, with the arguments that `start` has saved."""
    machine = MACHINES / launch["id"]
    saved = json.loads((machine / "launch.json").read_text())
    (machine / "suspended").unlink(missing_ok=True)
    command = [os.environ.get("HOOK_USHER", "usher"), *saved["args"]]
    with open(machine / "log", "a") as log:
        env = os.environ | saved["env"]
        subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    return {}


def state_of(machine: Path) -> str:
    """Returns a machine's state, in which "stopped" is usher's word for suspended."""
    if pid_of(machine):
        return "running"
    return "stopped" if (machine / "suspended").exists() else "exited"


def pid_of(machine: Path) -> int | None:
    """Returns the process id of a machine's worker, if that is running.

    It searches by the worker's arguments, because this script may be killed before it
    can save a process id. The `args` from usher start with `worker --launch ID`.
    """
    wanted = [b"worker", b"--launch", machine.name.encode()]
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            arguments = (process / "cmdline").read_bytes().split(b"\0")
            if arguments[1:4] == wanted:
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
    answer = COMMANDS[sys.argv[1]](json.load(sys.stdin))
    json.dump(answer, sys.stdout)
