"""Finds the outside programs and files that tests need, and starts llama.cpp.

If one is missing, the calling test is skipped. `eval "$(.ci/tools)"` installs the
programs and sets their variables. `.ci/run` sets OUTSIDE_DATA.
"""

import os
import shutil
from pathlib import Path

import pytest

from harness.ports import free_address, port_of
from harness.processes import Server
from harness.testbed import wait_until_healthy


def needed_file(variable, *parts):
    """Returns the path in an environment variable, with `parts` joined to it."""
    path = Path(os.environ.get(variable, "/not-set"), *parts)
    if not path.exists():
        pytest.skip(f"${variable} does not lead to {path.name}")
    return str(path)


def needed_program(name):
    path = shutil.which(name)
    if path is None:
        pytest.skip(f"{name} is not installed")
    return path


def llama_command(port):
    """Returns the command for a llama.cpp server that runs SmolLM2 on one thread."""
    return [
        needed_file("LLAMA_SERVER"),
        *["--model", needed_file("SMOLLM2_GGUF"), "--threads", "1"],
        *["--host", "127.0.0.1", "--port", str(port), "--offline", "--no-ui"],
    ]


def start_llama(processes, *flags):
    """Starts a llama.cpp server with four slots, and waits until it is healthy."""
    address = free_address()
    # The slots share the context, so each holds 2,048 tokens. `--cache-ram 0` turns off
    # a cache of earlier prompts that could grow to 8 GiB.
    settings = "--alias smollm2 --ctx-size 8192 --parallel 4 --metrics --cache-ram 0"
    command = [*llama_command(port_of(address)), *settings.split(), *flags]
    server = Server(processes, "llama", address, command).start()
    wait_until_healthy(server)
    return server
