"""SIGUSR2 hands a gateway over to a new process: beside another gateway on a real
PostgreSQL, and not at all where the gateway is a container's first process.

The leader is the one gateway that launches and stops workers.
"""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from harness.gateway import API_KEY, QUICK_START_FLAGS, Gateway
from harness.programs import USHER
from harness.testbed import Testbed, simulated_engine_command
from harness.wait import eventually

NEW_PID_NAMESPACE = "unshare --user --map-root-user --pid --fork --mount-proc".split()


def billed_requests(gateways):
    # Asking a gateway makes it save its usage, so the last answer has everyone's.
    answers = [gateway.admin("/api/usage") for gateway in gateways]
    return sum(row["requests"] for row in answers[-1])


def keep_asking(gateway, stop):
    """Sends requests on one kept connection until `stop`, and counts them."""
    body = {"model": "llm", "prompt": "Hi", "max_tokens": 8}
    count = 0
    with requests.Session() as session:
        session.headers["x-api-key"] = API_KEY
        while not stop.is_set():
            reply = session.post(f"{gateway.url}/v1/completions", json=body, timeout=60)
            assert reply.status_code == 200, reply.text
            count += 1
    return count


def test_a_leader_stays_the_leader_and_each_request_is_billed_once(tmp_path, postgres):
    tables = f"""
        [endpoints.scaling]
        benchmark = false
        min_workers = 2
        [[endpoints.groups]]
        name = "local"
        provider = "process"
        command = {simulated_engine_command()}
        max_workers = 2
    """
    with Testbed(tmp_path) as testbed:
        testbed.write_config(tables, top=f'state = "{postgres.new_database()}"')
        gateways = [testbed.start_gateway() for _ in range(2)]
        for gateway in gateways:
            gateway.wait_for_workers(2)
        leader, follower = sorted(gateways, key=Gateway.is_leader, reverse=True)
        launched = testbed.launched_sidecars()

        stop = threading.Event()
        with ThreadPoolExecutor(6) as pool:
            clients = [pool.submit(keep_asking, one, stop) for one in gateways * 3]
            try:
                for gateway in gateways:
                    gateway.process.send_signal(signal.SIGUSR2)
                    assert gateway.process.wait(60) == 0
            finally:
                stop.set()
        completed = sum(client.result() for client in clients)

        eventually(leader.is_leader)
        assert "now leads" not in follower.log.read_text()
        assert testbed.launched_sidecars() == launched
        eventually(lambda: billed_requests(gateways) >= completed)
        assert billed_requests(gateways) == completed


@pytest.mark.parametrize(
    ("wrapper", "reason"),
    [
        ([], "this process is PID 1"),
        (["sh", "-c", '"$@"; exit', "init"], "PID 1 has started this process"),
        (["sh", "-c", '"$@" --threads 1; exit', "-"], "PID 1 has started this process"),
    ],
    ids=["alone", "under an init", "under an entrypoint script"],
)
def test_the_first_process_of_a_container_refuses(tmp_path, wrapper, reason):
    if subprocess.run([*NEW_PID_NAMESPACE, "true"], check=False).returncode != 0:
        pytest.skip("this user cannot make a PID namespace")
    with Testbed(tmp_path) as testbed:
        usher = [*NEW_PID_NAMESPACE, *wrapper, USHER]
        gateway = Gateway(testbed, usher, QUICK_START_FLAGS).start()
        gateway.wait_until_up()
        pid = gateway.process.pid
        for _ in range(2 if wrapper else 1):
            with open(f"/proc/{pid}/task/{pid}/children") as children:
                pid = int(children.read())
        os.kill(pid, signal.SIGUSR2)
        error = eventually(lambda: gateway.status()["gateway"]["handover_error"])
        assert reason in error


@pytest.mark.parametrize(
    "script",
    ['USHER_FORCE_HANDOVER=1 "$@"', """setsid sh -c '"$@" &' - "$@" """],
    ids=["overridden", "orphaned"],
)
def test_a_gateway_hands_over_under_a_pid_1_that_goes_on(tmp_path, script):
    if subprocess.run([*NEW_PID_NAMESPACE, "true"], check=False).returncode != 0:
        pytest.skip("this user cannot make a PID namespace")
    # PID 1 signals the gateway, whose id in the status holds only in the namespace.
    pid_file = tmp_path / "pid"
    os.mkfifo(pid_file)
    init = f'{script} & read pid < {pid_file}; kill -USR2 "$pid"; sleep 60'
    with Testbed(tmp_path) as testbed:
        usher = [*NEW_PID_NAMESPACE, "--kill-child", "sh", "-c", init, "-", USHER]
        gateway = Gateway(testbed, usher, QUICK_START_FLAGS).start()
        gateway.wait_until_up()
        old = gateway.status()["gateway"]["pid"]
        pid_file.write_text(f"{old}\n")
        eventually(lambda: gateway.status()["gateway"]["pid"] != old)
        gateway.process.kill()
