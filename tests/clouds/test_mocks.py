"""Both mocks run their machines, keep true accounts and inject their faults."""

import json
import sys
from pathlib import Path

import pytest
import requests

from harness.procfs import processes_with_variable
from harness.wait import eventually
from injected import Fault, Injector
from mock_cloud import ACCOUNT_KEY, UNKNOWN_STATE


class Customer:
    """Makes the same few calls in either cloud's words."""

    def __init__(self, name, api_url):
        self.is_vast = name == "vast"
        self.api_url = api_url
        self.offer_ids = iter(range(101, 109))

    def send(self, method, path, key=ACCOUNT_KEY, **options):
        headers = {"authorization": f"Bearer {key}"}
        return requests.request(method, self.api_url + path, headers=headers, **options)

    def create(self, script="exec sleep 600", **env):
        body = {"image": "x", "env": env}
        if self.is_vast:
            body |= {"runtype": "args", "onstart": "/bin/sh", "args": ["-c", script]}
            return self.send("PUT", f"/api/v0/asks/{next(self.offer_ids)}/", json=body)
        args = json.dumps({"entrypoint": ["/bin/sh"], "cmd": ["-c", script]})
        body |= {"name": "x", "gpu": {"id": "NVIDIA GeForce RTX 4090"}, "args": args}
        return self.send("POST", "/pods", json=body)

    def list(self):
        return self.send("GET", "/api/v1/instances/" if self.is_vast else "/pods")

    def delete(self, machine, key=ACCOUNT_KEY):
        path = "/api/v0/instances/{}/" if self.is_vast else "/pods/{}"
        return self.send("DELETE", path.format(machine.id), key)


@pytest.fixture
def customer(cloud):
    return Customer(cloud.name, cloud.api_url)


def test_a_machine_has_a_clean_environment_and_dies_whole(cloud, customer, tmp_path):
    customer.create("setsid sleep 600 & env; echo done; wait", MARK=str(tmp_path))
    [machine] = cloud.machines
    eventually(lambda: "done" in machine.log_lines())
    log = "\n".join(machine.log_lines())
    assert f"HOME={machine.folder}" in log and machine.key in log
    assert "PYTEST" not in log and ACCOUNT_KEY not in log

    assert customer.delete(machine).ok
    assert processes_with_variable("MARK", str(tmp_path)) == []
    assert (cloud.rented(), cloud.peak_price) == ([], machine.price)


def test_a_machines_key_opens_only_that_machine(cloud, customer):
    customer.create()
    customer.create()
    first, second = cloud.machines
    assert customer.delete(second, first.key).status_code == 403
    assert not customer.delete(second, "wrong").ok
    assert customer.delete(first, first.key).ok
    assert (first.deleted_by, cloud.rented()) == ("itself", [second])


def test_each_fault_has_its_effect(cloud, customer):
    cloud.faults.order(Fault.LOST_REPLY, 2)
    with pytest.raises(requests.ConnectionError):
        customer.create()
    assert customer.create().status_code == 502
    assert len(cloud.rented()) == 2

    for fault, status in [(Fault.RATE_LIMIT, 429), (Fault.FAILED_PAGE, 500)]:
        cloud.faults.order(fault)
        assert customer.list().status_code == status
    cloud.faults.order(Fault.UNKNOWN_STATE)
    assert UNKNOWN_STATE in customer.list().text.lower()

    cloud.lag_seconds = 600
    cloud.faults.order(Fault.LAGGING_LIST)
    customer.create(MARK="hidden")
    assert len(cloud.rented()) == 3
    assert "hidden" not in customer.list().text


def test_hasty_calls_are_refused(cloud, customer):
    cloud.has_rate_limits = True
    eventually(lambda: customer.list().status_code == 429, interval=0)
    assert len(cloud.hasty_calls) == 1


def test_a_seed_fixes_the_faults():
    def draws(seed):
        injector = Injector(seed)
        injector.chances[Fault.LOST_REPLY] = 0.5
        return [injector.strikes(Fault.LOST_REPLY) for _ in range(64)]

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize("name", ["vast", "runpod"])
def test_the_program_serves_and_takes_its_machines_along(name, testbed, tmp_path):
    program = testbed.start(sys.executable, Path(__file__).with_name(f"{name}.py"))
    eventually(lambda: "api_key" in program.log.read_text())
    api_url = program.log.read_text().split('"')[1]
    assert Customer(name, api_url).create(MARK=str(tmp_path)).ok
    eventually(lambda: processes_with_variable("MARK", str(tmp_path)))

    program.terminate()
    assert program.wait(60) == 0
    assert processes_with_variable("MARK", str(tmp_path)) == []
