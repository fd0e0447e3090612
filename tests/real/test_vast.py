"""Vast's own SDKs and PyWorkers (its stock workers) work with usher, unchanged.

They come from PyPI in two versions, and run on loopback.

A PyWorker takes the place of usher's sidecar. With relayed tickets, clients reach it
through the gateway, at /w/WORKER. With direct tickets they call it themselves.
"""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from harness.gateway import API_KEY
from harness.ports import free_port, port_of
from harness.wait import eventually
from installed import llama_command, needed_file

SCRIPTS = Path(__file__).parent / "vast"
# Each of these variables names a Python that has one version of Vast's package.
VERSIONS = ["VASTAI_PYTHON", "VASTAI_SDK_PYTHON"]
MASTER_TOKEN = "the-master-token"


class Vast:
    """Starts Vast's programs against a gateway, each in a folder of its own."""

    def __init__(self, testbed, gateway):
        self.testbed = testbed
        self.gateway = gateway
        self.numbers = itertools.count(1)

    def new_folder(self):
        folder = self.testbed.folder / f"vast-{next(self.numbers)}"
        folder.mkdir()
        return folder

    def start_pyworker(self, version, engine_url):
        port = str(free_port())
        # PyWorker takes its settings from these variables. On Vast's machines,
        # VAST_TCP_PORT_N is the public port that leads to the container's port N.
        env = {
            "REPORT_ADDR": f"{self.gateway.url}/vast/llm",
            "MASTER_TOKEN": MASTER_TOKEN,
            "CONTAINER_ID": str(next(self.numbers)),
            "PUBLIC_IPADDR": "127.0.0.1",
            "WORKER_PORT": port,
            f"VAST_TCP_PORT_{port}": port,
            "WORKER_HTTP_PORT": str(free_port()),
        }
        command = [needed_file(version), SCRIPTS / "worker.py", port_of(engine_url)]
        log = self.testbed.new_log("pyworker")
        return self.testbed.start(*command, log=log, env=env, folder=self.new_folder())

    def start_sdk(self, version, callers=1, rounds=1, modes=("plain", "stream")):
        """Starts vast/client.py, whose result `result_of` returns."""
        script = [needed_file(version), SCRIPTS / "client.py"]
        arguments = [self.gateway.url, API_KEY, callers, rounds, *modes]
        folder = self.new_folder()
        # The output has a key in it, so it stays out of the servers' `*.log` files.
        log = folder / "output.txt"
        return self.testbed.start(*script, *arguments, log=log, folder=folder)

    def run_both_sdks(self, **arguments):
        clients = [self.start_sdk(version, **arguments) for version in VERSIONS]
        return [result_of(client) for client in clients]


@pytest.fixture
def vast(testbed, gateway):
    return Vast(testbed, gateway)


def result_of(client):
    """Waits for vast/client.py, and returns the JSON that its docstring describes."""
    assert client.wait(300) == 0, client.log.read_text()
    lines = client.log.read_text().splitlines()
    return json.loads(next(line for line in lines if line.startswith('{"answers"')))


def test_both_sdks_wake_llama_cpp_from_zero_and_then_use_it_warm(
    testbed, gateway, vast
):
    engine = [*llama_command("{port}"), "--ctx-size", "2048"]
    # The pause is longer than /route/ holds a call, so the SDKs are told to wait.
    command = ["sh", "-c", 'sleep 4; exec "$@"', "sh", *engine]
    gateway.serve(f"""
        [[endpoints.groups]]
        name = "g"
        provider = "process"
        max_workers = 1
        command = {json.dumps(command)}
    """)
    cold_results = vast.run_both_sdks()
    warm_results = vast.run_both_sdks()

    told_to_wait = 'usher_route_requests_total{endpoint="llm",outcome="starting"}'
    assert gateway.metric(told_to_wait) > 0
    for result in cold_results + warm_results:
        assert len(result["calls"]) == 2, result
        assert all("Paris" in answer["text"] for answer in result["answers"]), result
        assert [worker["status"] for worker in result["workers"]] == ["running"]
    logs = "".join(path.read_text() for path in testbed.folder.glob("**/*.log"))
    assert API_KEY not in logs
    assert warm_results[0]["key"] not in logs


def test_both_pyworkers_serve_every_client_from_llama_cpp_and_outlast_a_restart(
    testbed, gateway, vast, llamas
):
    config = f"""
        policy = "round-robin"
        backend = "openai"
        vast = {{ master_token = "{MASTER_TOKEN}", slots = 4 }}
    """
    gateway.serve(config)
    for version, engine in zip(VERSIONS, llamas, strict=True):
        vast.start_pyworker(version, engine)
    # The second pass runs after a restart of the gateway.
    for _ in range(2):
        gateway.wait_for_workers(2)
        for version in VERSIONS:
            modes = ["plain", "plain", "stream", "stream"]
            answers = result_of(vast.start_sdk(version, modes=modes))["answers"]
            for answer in answers:
                assert "Paris" in answer["text"], answers
                assert answer["url"].startswith(f"{gateway.url}/w/"), answers
            # Each mode has gone to both workers.
            assert answers[0]["url"] != answers[1]["url"]
            assert answers[2]["url"] != answers[3]["url"]

        flags = "--requests 6 --input-tokens 8 --max-tokens 8".split()
        stage = testbed.run_load(*gateway.ticket_flags(), *flags)
        assert stage["completed"] == 6
        assert len(stage["workers"]) == 2
        assert stage["output_tokens_estimated"] is False

        messages = [{"role": "user", "content": "Hi"}]
        reply = requests.post(
            f"{gateway.url}/v1/chat/completions",
            json={"model": "llm", "messages": messages, "max_tokens": 4},
            headers={"Authorization": f"Bearer {API_KEY}"},
        )
        assert reply.json()["choices"][0]["message"]["content"]
        eventually(lambda: gateway.worker_values("in_flight") == [0, 0])
        gateway.serve(config)


def test_both_pyworkers_serve_the_2023_client(testbed, gateway, vast):
    client = needed_file("OUTSIDE_DATA", "clients", "test_LLM.py")
    engine = testbed.start_engine()
    gateway.serve(f"""
        policy = "round-robin"
        backend = "tgi"
        vast = {{ master_token = "{MASTER_TOKEN}" }}
    """)
    for version in VERSIONS:
        vast.start_pyworker(version, engine.url)
    gateway.wait_for_workers(2)

    command = [sys.executable, client, API_KEY, "llm", "Hello", "2", "--use_auth"]
    # Without --server_address the client would call a public host.
    command += ["--server_address", gateway.url]
    for backend in [[], ["--backend", "OOBA"]]:
        for stream in [[], ["--generate_stream"]]:
            arguments = command + backend + stream
            output = subprocess.check_output(arguments, text=True, timeout=120)
            assert "Failed" not in output
            assert "decoding error" not in output
    # The client ran four times, with two requests each.
    eventually(lambda: gateway.worker_values("completed") == [4, 4])
    assert gateway.worker_values("in_flight") == [0, 0]


def test_direct_tickets_open_both_pyworkers_before_and_after_a_restart(
    testbed, gateway, vast
):
    engine = testbed.start_engine()
    config = f"""
        policy = "round-robin"
        vast = {{ master_token = "{MASTER_TOKEN}", direct_tickets = true }}
    """
    gateway.serve(config)
    for version in VERSIONS:
        vast.start_pyworker(version, engine.url)
    for _ in range(2):
        gateway.wait_for_workers(2)
        # Each SDK sends 160 requests: 20 callers, 4 rounds and 2 modes.
        for result in vast.run_both_sdks(callers=20, rounds=4):
            urls = {answer["url"] for answer in result["answers"]}
            assert urls == set(gateway.worker_values("url"))
            assert [len(calls) for calls in result["calls"]] == [1] * 160
        eventually(lambda: sum(gateway.worker_values("completed")) == 320)
        assert gateway.worker_values("in_flight") == [0, 0]
        gateway.serve(config)


def most_in_one_second(times):
    return max(sum(start <= time < start + 1 for time in times) for start in times)


@pytest.mark.parametrize("kind", ["sidecar", "relayed", "direct"])
def test_requests_of_a_killed_worker_finish_on_another_without_spinning(
    testbed, gateway, vast, kind
):
    """The workers are usher's sidecars, or PyWorkers with relayed or direct tickets."""
    engine = testbed.start_engine()
    gateway.serve(f"""
        [endpoints.vast]
        master_token = "{MASTER_TOKEN}"
        direct_tickets = {json.dumps(kind == "direct")}
    """)
    if kind == "sidecar":
        sidecars = [testbed.start_sidecar(gateway.url, engine.url) for _ in range(2)]
        workers = [sidecar.process for sidecar in sidecars]
    else:
        workers = [vast.start_pyworker(version, engine.url) for version in VERSIONS]
    gateway.wait_for_workers(2)
    clients = [
        vast.start_sdk(version, callers=4, rounds=40, modes=["plain"])
        for version in VERSIONS
    ]
    eventually(
        lambda: (
            min(gateway.worker_values("in_flight")) >= 3
            and min(gateway.worker_values("completed")) > 0
        )
    )

    workers[0].kill()

    results = [result_of(client) for client in clients]
    # For each request, these are the times at which the SDK called /route/.
    route_calls = [calls for result in results for calls in result["calls"]]
    assert [len(result["answers"]) for result in results] == [160, 160]
    assert len(route_calls) == 320
    retried = sum(len(calls) > 1 for calls in route_calls)
    highest_rate = max(most_in_one_second(calls) for calls in route_calls)
    print(f"{kind}: {retried} asked again, at most {highest_rate} calls a second")
    assert retried > 0
    assert highest_rate <= 10
