"""Vast's own SDKs and stock workers from PyPI, unchanged, on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from common import free_address
from conftest import JOIN_TOKEN, JOINABLE, KEY, USHER, Gateway, eventually, metric, needed_file

SCRIPTS = Path(__file__).parent / "vast"
VERSIONS = ["VASTAI_PYTHON", "VASTAI_SDK_PYTHON"]
MASTER_TOKEN = "the-master-token"


class VastGateway(Gateway):
    def until(self, field, values):
        eventually(lambda: self.workers(field) == values)

    def add_sidecar(self, engine):
        place = ["--gateway", self.url, "--endpoint", "llm", "--join-token", JOIN_TOKEN, "--listen", "127.0.0.1:0"]
        self.start(USHER, "worker", *place, "--engine", engine)
        return self.running[-1]

    def add_stock_worker(self, version, engine):
        number, port, other_port = len(self.running), free_address().split(":")[1], free_address().split(":")[1]
        env = {
            "REPORT_ADDR": f"{self.url}/vast/llm",
            "MASTER_TOKEN": MASTER_TOKEN,
            "CONTAINER_ID": str(number),
            "PUBLIC_IPADDR": "127.0.0.1",
            "WORKER_PORT": port,
            f"VAST_TCP_PORT_{port}": port,
            "WORKER_HTTP_PORT": other_port,
        }
        command = [needed_file(version), SCRIPTS / "worker.py", engine.rsplit(":", 1)[1]]
        (folder := self.folder / f"worker{number}").mkdir()
        with open(folder / "log", "w") as log:
            self.running.append(subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=log, stderr=log))
        return self.running[-1]

    def start_sdk(self, version, callers=1, rounds=1, modes=("plain", "stream")):
        command = [needed_file(version), SCRIPTS / "client.py", self.url, KEY, str(callers), str(rounds), *modes]
        (folder := self.folder / f"client{len(self.running)}").mkdir()
        self.running.append(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE))
        return self.running[-1]

    def run_both_sdks(self, **arguments):
        return [result_of(client) for client in [self.start_sdk(version, **arguments) for version in VERSIONS]]


def result_of(client):
    output = client.communicate(timeout=300)[0]
    assert client.returncode == 0
    return json.loads(output.splitlines()[-1])


@pytest.fixture
def gateway(tmp_path):
    with VastGateway(tmp_path, JOINABLE) as gateway:
        yield gateway


def test_both_sdks_wake_llama_cpp_from_zero_and_then_use_it_warm(gateway):
    engine = [needed_file("LLAMA_SERVER"), "-m", needed_file("SMOLLM2_GGUF"), "--offline", "--no-ui", "-t", "1"]
    # The pause makes sure that the SDKs are told to wait.
    command = json.dumps(["sh", "-c", 'sleep 4; exec "$@"', "sh", *engine, "-c", "2048", "--port", "{port}"])
    gateway.serve(f'[[endpoints.groups]]\nname = "g"\nprovider = "process"\nmax_workers = 1\ncommand = {command}')
    cold, warm = gateway.run_both_sdks(), gateway.run_both_sdks()
    assert metric(gateway.admin, 'usher_route_requests_total{endpoint="llm",outcome="starting"}') > 0
    for result in cold + warm:
        assert len(result["calls"]) == 2 and all("Paris" in answer["text"] for answer in result["answers"]), result
        assert [worker["status"] for worker in result["workers"]] == ["running"]
    logs = "".join(path.read_text() for path in gateway.folder.glob("**/*.log"))
    assert KEY not in logs and warm[0]["key"] not in logs


def test_both_stock_workers_serve_every_client_from_llama_cpp_and_outlast_a_restart(gateway, llamas, load):
    tables = f'backend = "openai"\nvast = {{ master_token = "{MASTER_TOKEN}", slots = 4 }}'
    gateway.serve(f'policy = "round-robin"\n{tables}')
    for version, engine in zip(VERSIONS, llamas, strict=True):
        gateway.add_stock_worker(version, engine)
    for _ in range(2):
        gateway.until("state", ["ready", "ready"])
        for version in VERSIONS:
            answers = result_of(gateway.start_sdk(version, rounds=1, modes=["plain", "plain", "stream", "stream"]))[
                "answers"
            ]
            assert all("Paris" in it["text"] and it["url"].startswith(f"{gateway.url}/w/") for it in answers), answers
            assert [len({answers[n]["url"], answers[n + 1]["url"]}) for n in (0, 2)] == [2, 2]
        stage = load(
            "--gateway",
            gateway.url,
            "--endpoint",
            "llm",
            "--api-key",
            KEY,
            "--requests",
            6,
            "--input-tokens",
            8,
            "--max-tokens",
            8,
        )
        assert (stage["completed"], len(stage["workers"]), stage["output_tokens_estimated"]) == (6, 2, False)
        chat = {"model": "llm", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
        reply = requests.post(
            f"{gateway.url}/v1/chat/completions", json=chat, headers={"Authorization": f"Bearer {KEY}"}
        )
        assert reply.json()["choices"][0]["message"]["content"]
        gateway.until("in_flight", [0, 0])
        gateway.serve(f'policy = "round-robin"\n{tables}')


def test_both_stock_workers_serve_the_2023_client(gateway):
    client, engine = needed_file("OUTSIDE_DATA", "clients", "test_LLM.py"), gateway.start_engine()
    gateway.serve(f'policy = "round-robin"\nbackend = "tgi"\nvast = {{ master_token = "{MASTER_TOKEN}" }}')
    for version in VERSIONS:
        gateway.add_stock_worker(version, engine)
    gateway.until("state", ["ready", "ready"])
    # Without --server_address it would call a public host.
    command = [sys.executable, client, KEY, "llm", "Hello", "2", "--server_address", gateway.url, "--use_auth"]
    for flags in [[], ["--generate_stream"], ["--backend", "OOBA"], ["--backend", "OOBA", "--generate_stream"]]:
        output = subprocess.run([*command, *flags], stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout
        assert "Failed" not in output and "decoding error" not in output, output
    gateway.until("completed", [4, 4])
    assert gateway.workers("in_flight") == [0, 0]


def test_direct_tickets_open_both_stock_workers_before_and_after_a_restart(gateway):
    engine = gateway.start_engine()
    tables = f'vast = {{ master_token = "{MASTER_TOKEN}", direct_tickets = true }}'
    gateway.serve(f'policy = "round-robin"\n{tables}')
    for version in VERSIONS:
        gateway.add_stock_worker(version, engine)
    for _ in range(2):
        gateway.until("state", ["ready", "ready"])
        for result in gateway.run_both_sdks(callers=20, rounds=4):
            assert {answer["url"] for answer in result["answers"]} == set(gateway.workers("url"))
            assert [len(calls) for calls in result["calls"]] == [1] * 160
        eventually(lambda: sum(gateway.workers("completed")) == 320)
        assert gateway.workers("in_flight") == [0, 0]
        gateway.serve(f'policy = "round-robin"\n{tables}')


@pytest.mark.parametrize("kind", ["sidecar", "relayed", "direct"])
def test_requests_of_a_killed_worker_finish_on_another_without_spinning(gateway, kind):
    engine = gateway.start_engine()
    gateway.serve(f'vast = {{ master_token = "{MASTER_TOKEN}", direct_tickets = {json.dumps(kind == "direct")} }}')
    add = {"sidecar": lambda _, engine: gateway.add_sidecar(engine)}.get(kind, gateway.add_stock_worker)
    victim, _ = [add(version, engine) for version in VERSIONS]
    gateway.until("state", ["ready", "ready"])
    clients = [gateway.start_sdk(version, callers=4, rounds=40, modes=["plain"]) for version in VERSIONS]
    eventually(lambda: min(gateway.workers("in_flight")) >= 3 and min(gateway.workers("completed")) > 0)
    victim.kill()
    results = [result_of(client) for client in clients]
    requests_calls = [calls for result in results for calls in result["calls"]]
    assert [len(result["answers"]) for result in results] == [160, 160] and len(requests_calls) == 320
    busiest = max(sum(at <= other < at + 1 for other in calls) for calls in requests_calls for at in calls)
    print(f"{kind}: {sum(len(calls) > 1 for calls in requests_calls)} asked again, at most {busiest} calls a second")
    assert any(len(calls) > 1 for calls in requests_calls) and busiest <= 10
