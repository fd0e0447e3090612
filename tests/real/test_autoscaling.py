"""A gateway launches real llama.cpp workers under load, and retires them afterwards."""

import json
import subprocess
from pathlib import Path

import requests

from harness.wait import eventually
from installed import llama_command, needed_program

GROUP = "llama"


def count_engines(testbed):
    """Counts the test's llama.cpp processes, as the operating system sees them."""
    programs = [
        process.arguments[0] for process in testbed.running() if process.arguments
    ]
    return sum(Path(program).name == "llama-server" for program in programs)


def test_llama_cpp_goes_from_zero_to_two_workers_and_back(testbed, gateway):
    command = llama_command("{port}")
    # `--cache-ram 0` turns off a cache of earlier prompts that could grow to 8 GiB.
    command += "--ctx-size 2048 --parallel 2 --cache-ram 0".split()
    gateway.serve(f"""
        scaling = {{ idle_after = "3s" }}
        [[endpoints.groups]]
        name = "{GROUP}"
        provider = "process"
        command = {json.dumps(command)}
        max_workers = 2
        price = 1
    """)
    assert eventually(gateway.scaling)["launches"] == []

    flags = "--concurrency 6 --duration 30s --input-tokens 16 --max-tokens 16"
    stage = testbed.run_load(*gateway.ticket_flags(), *flags.split())
    assert stage["failed"] == 0
    assert len(stage["workers"]) == 2
    assert count_engines(testbed) == 2
    page = requests.get(f"{gateway.admin_url}/metrics").text
    # This matches an amount that starts with 0.0, which is under ten cents.
    assert f'usher_spent_dollars_total{{endpoint="llm",group="{GROUP}"}} 0.0' in page

    eventually(lambda: gateway.scaling()["launches"] == [])
    assert count_engines(testbed) == 0
    assert gateway.scaling()["groups"][0]["launched"] == 2
    lint = [needed_program("promtool"), "check", "metrics"]
    subprocess.run(lint, input=page, text=True, check=True)
