"""Three gateways on a real PostgreSQL, and one on a full disk. What is printed is measured; `pytest -s` shows it."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
from balancer import Balancer
from common import free_address
from conftest import JOIN_TOKEN, KEY, USHER, Processes, eventually, metric
from postgres import Postgres

OUTAGE_SECONDS = float(os.environ.get("OUTAGE_SECONDS", "12"))


class Gateway:
    def __init__(self, cluster, *flags):
        self.cluster, self.url, self.admin = cluster, f"http://{free_address()}", f"http://{free_address()}"
        self.flags = flags
        self.start()

    def start(self):
        self.log = self.cluster.folder / f"{len(self.cluster.running)}.log"
        self.cluster.start(USHER, "serve", "--listen", self.url[7:], "--admin-listen", self.admin[7:], *self.flags)
        self.process = self.cluster.running[-1]

    def status(self):
        return requests.get(f"{self.admin}/api/status", timeout=10).json()

    def leads(self):
        return self.status()["gateway"]["role"] == "leader"

    def states(self):
        return [worker["state"] for worker in self.status()["endpoints"][0]["workers"]]

    def served(self):
        return metric(self.admin, 'usher_requests_total{endpoint="llm",outcome="completed"}')

    def complete(self, key=KEY):
        body = {"model": "llm", "prompt": "Hi", "max_tokens": 2}
        return requests.post(f"{self.url}/v1/completions", json=body, headers={"x-api-key": key}).status_code

    def operate(self, *command):
        return subprocess.check_output([USHER, *command, "--admin", self.admin], text=True).strip()


class Cluster(Processes):
    def __init__(self, folder, state):
        super().__init__(folder)
        self.state, self.group, self.loads = state, f"g{free_address().rsplit(':', 1)[1]}", []

    def configure(self, scaling=None):
        group = f"""
            [endpoints.scaling]
            benchmark = false
            {scaling}
            [[endpoints.groups]]
            name = "{self.group}"
            provider = "process"
            command = ["{USHER}", "engine", "--listen", "{{port}}"]
            max_workers = 4
        """
        (self.folder / "usher.toml").write_text(f"""
            state = "{self.state}"
            keys = [{{ name = "app", secret = "{KEY}" }}]
            [[endpoints]]
            name = "llm"
            join_token = "{JOIN_TOKEN}"
            {group if scaling else ""}
        """)

    def form(self, scaling=None):
        """Three gateways, the leader first."""
        self.configure(scaling)
        gateways = [Gateway(self) for _ in range(3)]
        eventually(lambda: all(len(gateway.status()["gateway"]["peers"]) == 2 for gateway in gateways))
        if scaling:
            eventually(lambda: any(gateway.leads() for gateway in gateways))
        return sorted(gateways, key=Gateway.leads, reverse=True)

    def add_worker(self, gateway):
        engine, place = free_address(), ["--endpoint", "llm", "--join-token", JOIN_TOKEN, "--listen", "127.0.0.1:0"]
        self.start(USHER, "engine", "--listen", engine)
        self.start(USHER, "worker", "--gateway", gateway.url, "--engine", engine, *place)
        return f"http://{engine}"

    def load(self, gateway, *pace, tokens=16):
        result = self.folder / f"load{len(self.running)}.json"
        target = ["--gateway", gateway.url, "--endpoint", "llm", "--api-key", KEY, "--json", result]
        size = ["--duration", "10m", "--input-tokens", "16", "--max-tokens", str(tokens)]
        self.start(USHER, "load", *target, *size, *(pace or ["--rate", "5"]))
        self.loads.append((self.running[-1], result))

    def finish_loads(self):
        for process, _ in self.loads:
            process.send_signal(signal.SIGINT)
            process.wait(60)
        stages = [json.loads(result.read_text())["stages"][0] for _, result in self.loads]
        assert [stage["failed"] for stage in stages] == [0] * len(stages), [stage["failures"] for stage in stages]
        assert all(stage["completed"] > 0 for stage in stages)
        return sum(stage["completed"] for stage in stages)

    def sidecars(self):
        """Of the launched workers, as the system has them."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            try:
                words = (process / "cmdline").read_text().split("\0")
            except OSError:
                continue
            if words[1:3] == ["worker", "--launch"] and words[3].startswith(f"{self.group}-"):
                found[words[3]] = int(process.name)
        return found

    def stop(self):
        super().stop()
        for pid in self.sidecars().values():
            os.kill(pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def postgres():
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture
def cluster(tmp_path, postgres):
    cluster = Cluster(tmp_path, postgres.new_database())
    yield cluster
    cluster.stop()
    assert not any("ss%2Fword" in log.read_text() for log in tmp_path.glob("*.log"))


def seconds_until(condition):
    began = time.monotonic()
    eventually(condition)
    return time.monotonic() - began


def until_ready(gateways, workers):
    eventually(lambda: all(gateway.states() == ["ready"] * workers for gateway in gateways))


def orders(gateways):
    return sum(gateway.log.read_text().count(" is ready after ") for gateway in gateways)


def test_a_killed_leader_is_replaced_with_no_double_launch_and_no_failed_request(cluster):
    leader, *others = cluster.form("min_workers = 2")
    until_ready([leader, *others], 2)
    (kept, _), (_, idle) = cluster.sidecars().items()
    for gateway in others:
        cluster.load(gateway)
    eventually(lambda: all(gateway.served() for gateway in others))

    leader.process.kill()
    # Now there is something to scale for.
    os.kill(idle, signal.SIGTERM)
    took = seconds_until(lambda: len(set(cluster.sidecars()) - {kept}) == 1 and idle not in cluster.sidecars().values())
    print(f"\nanother gateway had launched a worker {took:.1f} s after kill -9")
    until_ready(others, 2)
    assert [gateway.leads() for gateway in others].count(True) == 1
    assert kept in cluster.sidecars() and len(cluster.sidecars()) == 2 and orders(others) == 1
    print(f"{cluster.finish_loads()} requests at the other two, none failed")

    # Stopping hands the workers on, and only the last gateway takes them with it.
    for gateway, left in zip(sorted(others, key=Gateway.leads, reverse=True), [2, 0], strict=True):
        eventually(lambda it=gateway: it.leads() and it.status()["endpoints"][0]["scaling"])
        eventually(lambda it=gateway, left=left: len(it.status()["gateway"]["peers"]) == left // 2)
        gateway.process.terminate()
        assert (gateway.process.wait(60), len(cluster.sidecars())) == (0, left)


def test_a_leader_that_was_frozen_launches_nothing(cluster):
    leader, *others = cluster.form("min_workers = 1")
    until_ready([leader, *others], 1)
    [(first, pid)] = cluster.sidecars().items()
    leader.process.send_signal(signal.SIGSTOP)
    # When it wakes, it sees a pool below its minimum.
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: set(cluster.sidecars()) - {first})
    until_ready(others, 1)
    before, said = cluster.sidecars(), len(leader.log.read_text())

    leader.process.send_signal(signal.SIGCONT)
    eventually(lambda: "this one only routes" in leader.log.read_text())
    until_ready([leader], 1)
    assert leader.complete() == 200 and not leader.leads()
    assert cluster.sidecars() == before and " of group " not in leader.log.read_text()[said:]


def test_a_request_at_a_follower_wakes_the_pool_and_a_release_fails_none(cluster):
    leader, follower, other = cluster.form('idle_after = "3s"\nscale_down_after = "2s"')
    eventually(lambda: follower.status()["endpoints"][0]["scaling"])
    assert cluster.sidecars() == {}
    print(f"\na follower's first request took {seconds_until(lambda: follower.complete() == 200):.1f} s from zero")
    eventually(lambda: cluster.sidecars() == {} and follower.states() == [])

    # A drain at one gateway holds at all, and has the leader replace the worker.
    cluster.load(other, "--concurrency", "4")
    eventually(other.served)
    until_ready([leader, follower, other], 1)
    [first] = cluster.sidecars()
    follower.operate("drain", first)
    eventually(lambda: first not in cluster.sidecars() and other.states() == ["ready"])
    before = other.served()
    eventually(lambda: other.served() > before)
    cluster.finish_loads()


def test_a_follower_has_callers_come_back_while_a_new_worker_has_yet_to_reach_it(cluster):
    cluster.configure('idle_after = "10m"')
    leader = Gateway(cluster)
    eventually(leader.leads)
    # No sidecar reaches it there, so the moment lasts in which only the leader has the worker.
    follower = Gateway(cluster, "--advertise", f"http://{free_address()}")
    eventually(lambda: follower.status()["endpoints"][0]["scaling"])

    def refusal():
        return requests.post(f"{follower.url}/route/", json={"endpoint": "llm", "api_key": KEY}).json()["error"]["code"]

    assert refusal() == "starting"
    eventually(lambda: refusal() == "no_workers")
    [launch] = leader.status()["endpoints"][0]["scaling"]["launches"]
    assert launch["state"] == "ready" and launch["seconds"] >= 5


def test_routing_goes_on_without_the_database_and_no_usage_is_lost(cluster, postgres):
    gateways = cluster.form("min_workers = 2")
    until_ready(gateways, 2)
    secret, before = gateways[0].operate("keys", "create", "team"), cluster.sidecars()
    eventually(lambda: all(gateway.complete(secret) == 200 for gateway in gateways))
    for gateway in gateways:
        cluster.load(gateway)

    postgres.stop()
    try:
        back_at = time.monotonic() + OUTAGE_SECONDS
        eventually(lambda: all(metric(it.admin, "usher_store_up") == 0 and not it.leads() for it in gateways))
        while time.monotonic() < back_at:
            assert [gateway.complete(secret) for gateway in gateways] == [200] * 3
    finally:
        postgres.start()
    eventually(lambda: all(metric(gateway.admin, "usher_store_up") == 1 for gateway in gateways))
    eventually(lambda: [gateway.leads() for gateway in gateways].count(True) == 1)
    served = cluster.finish_loads()
    print(f"\n{served} signed requests around an outage of {OUTAGE_SECONDS:.0f} s, none failed")
    assert cluster.sidecars() == before

    def counted():
        series = 'usher_requests_total{{endpoint="llm",outcome="{}"}}'
        return sum(metric(it.admin, series.format(end)) for it in gateways for end in ["completed", "cancelled"])

    eventually(
        lambda: sum(row["requests"] for row in requests.get(f"{gateways[1].admin}/api/usage").json()) == counted()
    )


def test_keys_hold_everywhere_and_load_is_even(cluster):
    gateways = cluster.form()
    engines = [cluster.add_worker(gateways[0]) for _ in range(4)]
    until_ready(gateways, 4)
    for gateway in gateways:
        cluster.load(gateway, "--rate", "20", tokens=32)

    secret = gateways[0].operate("keys", "create", "team")
    eventually(lambda: all(gateway.complete(secret) == 200 for gateway in gateways))
    gateways[1].operate("keys", "revoke", "team")
    took = seconds_until(lambda: all(gateway.complete(secret) == 401 for gateway in gateways))
    print(f"\na revoked key was refused everywhere after {took:.1f} s")

    new = json.loads(gateways[2].operate("keys", "rotate-signing-key", "--json"))["kid"]
    eventually(
        lambda: all(requests.get(f"{it.url}/.well-known/jwks.json").json()["keys"][0]["kid"] == new for it in gateways)
    )

    def served():
        return [requests.get(f"{engine}/sim/stats").json()["completed"] for engine in engines]

    eventually(lambda: sum(served()) >= 2000)
    cluster.finish_loads()
    shares = [4 * count / sum(served()) for count in served()]
    print("shares of four equal workers:", " ".join(f"{share:.2f}" for share in shares))
    assert all(0.85 <= share <= 1.15 for share in shares)


def test_a_sidecar_that_knows_only_a_load_balancer_serves_every_gateway_and_outlasts_one(cluster):
    first, *others = gateways = cluster.form()
    with Balancer(first.url[7:]) as balancer:
        engine = cluster.add_worker(balancer)
        until_ready(gateways, 1)
        requests.post(f"{engine}/sim/faults", json={"hang": True})
        body = {"model": "llm", "prompt": "Hi", "max_tokens": 9}
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(requests.post, f"{first.url}/v1/completions", json=body, headers={"x-api-key": KEY})
            eventually(lambda: requests.get(f"{engine}/sim/stats").json()["received"] == 1)
            first.process.terminate()
            eventually(lambda: "this gateway has gone" in (cluster.folder / "4.log").read_text())
            requests.post(f"{engine}/sim/faults", json={})
            assert reply.result().ok and first.process.wait(60) == 0
        assert eventually(lambda: requests.get(f"{others[0].admin}/api/usage").json())[0]["completion_tokens"] == 9


def test_gateways_that_stop_together_take_their_workers_along(cluster):
    gateways = cluster.form("min_workers = 1")
    until_ready(gateways, 1)
    for gateway in gateways:
        gateway.process.terminate()
    assert [gateway.process.wait(60) for gateway in gateways] == [0] * 3 and cluster.sidecars() == {}


def test_a_sqlite_state_moves_into_postgresql(cluster):
    fixtures = Path(__file__).parents[1] / "states"
    expected = json.loads((fixtures / "1.json").read_text())
    (cluster.folder / "usher.db").write_bytes((fixtures / "1.db").read_bytes())
    subprocess.run(
        [USHER, "state", "copy", "--from", "usher.db", "--to", cluster.state], cwd=cluster.folder, check=True
    )
    gateway = cluster.form()[0]
    assert requests.get(f"{gateway.url}/.well-known/jwks.json").json() == expected["jwks"]
    assert [requests.get(f"{gateway.admin}/api/{name}").json() for name in ["keys", "usage"]] == [
        expected["keys"],
        expected["usage"],
    ]

    wrong = subprocess.run(
        [USHER, "serve", "--state", cluster.state.replace("p%40", "x")],
        cwd=cluster.folder,
        capture_output=True,
        text=True,
    )
    assert "password authentication failed" in wrong.stderr and "ss%2Fword" not in wrong.stderr


def test_a_full_disk_stops_no_request(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("no small disk can be mounted")
    cluster = Cluster(tmp_path, disk / "usher.db")
    try:
        cluster.configure()
        gateway = Gateway(cluster)
        cluster.add_worker(gateway)
        until_ready([gateway], 1)
        secret = gateway.operate("keys", "create", "team")
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], capture_output=True)

        def create(number):
            return requests.post(f"{gateway.admin}/api/keys", json={"name": f"{number:060}"})

        refusal = next(reply for reply in map(create, range(1000)) if not reply.ok)
        assert refusal.status_code == 503 and "disk is full" in refusal.text
        assert gateway.complete(secret) == 200
        # Nor does a restart need room.
        gateway.process.kill()
        gateway.process.wait()
        gateway.start()
        until_ready([gateway], 1)
        assert gateway.complete(secret) == 200

        (disk / "filler").unlink()
        assert create(1000).ok
        eventually(lambda: requests.get(f"{gateway.admin}/api/usage").json())
    finally:
        cluster.stop()
        subprocess.run(["umount", disk], check=True)
