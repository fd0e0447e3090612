"""Three gateways share a real PostgreSQL, and one gateway runs on a full disk.

The tests also print times that they measure, which `pytest -s` shows.

The leader is the one gateway that launches and stops workers, and the others are
followers. A launch is one worker that the gateway has ordered, and a group is the
config's description of one kind of such workers. The store is the shared database,
which the config calls `state`.
"""

import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from harness.forwarder import Forwarder
from harness.gateway import API_KEY, Gateway
from harness.new_fields import with_new_columns, with_new_fields
from harness.ports import free_address
from harness.programs import REPOSITORY, USHER
from harness.testbed import Testbed, first_stage, simulated_engine_command
from harness.wait import eventually, seconds_until

OUTAGE_SECONDS = float(os.environ.get("OUTAGE_SECONDS", "12"))
# A part of the password in harness/postgres.py, escaped as in the database's URL. No
# log may show it.
PASSWORD_FRAGMENT = "ss%2Fword"
POLL_SECONDS = 0.05


class Cluster:
    """Gateways that share one store, with their workers and background loads."""

    def __init__(self, testbed, state):
        self.testbed = testbed
        self.state = state
        # The process of each background load, by the path of its report.
        self.loads = {}

    def configure(self, scaling=None, engine_flags=()):
        """Writes the config. With `scaling` keys, the endpoint also gets a group."""
        tables = ""
        if scaling:
            tables = f"""
                [endpoints.scaling]
                benchmark = false
                {scaling}
                [[endpoints.groups]]
                name = "local"
                provider = "process"
                command = {simulated_engine_command(*engine_flags)}
                max_workers = 4
            """
        self.testbed.write_config(tables, top=f'state = "{self.state}"')

    def start_three(self, scaling=None):
        """Starts three gateways at once, and returns them with any leader first."""
        self.configure(scaling)
        gateways = [self.testbed.new_gateway().start() for _ in range(3)]
        eventually(lambda: all(len(gateway.peers()) == 2 for gateway in gateways))
        if scaling:
            eventually(lambda: count_leaders(gateways) > 0)
        return leader_first(gateways)

    def add_worker(self, gateway):
        """Starts an engine and its sidecar, and returns the engine's URL."""
        engine = self.testbed.start_engine()
        self.testbed.start_sidecar(gateway.url, engine.url)
        return engine.url

    def start_load(self, gateway, level_flags="--rate 5", tokens=16):
        report = self.testbed.folder / f"load-{len(self.loads)}.json"
        flags = f"{level_flags} --duration 10m --input-tokens 16 --max-tokens {tokens}"
        self.loads[report] = self.testbed.start_load(
            *gateway.ticket_flags(), "--json", report, *flags.split()
        )

    def finish_loads(self):
        """Stops the loads, asserts that no request failed, and counts the requests."""
        for process in self.loads.values():
            process.send_signal(signal.SIGINT)
            process.wait(60)
        stages = [first_stage(report) for report in self.loads]
        for stage in stages:
            assert stage["failed"] == 0, stage["failures"]
            assert stage["completed"] > 0
        return sum(stage["completed"] for stage in stages)

    def sidecars(self):
        """Returns the process id of each running launched sidecar, by its launch id."""
        return self.testbed.launched_sidecars()


@pytest.fixture
def cluster(tmp_path, postgres):
    with Testbed(tmp_path) as testbed:
        yield Cluster(testbed, postgres.new_database())
    for log in tmp_path.glob("*.log"):
        assert PASSWORD_FRAGMENT not in log.read_text()


def leader_first(gateways):
    return sorted(gateways, key=Gateway.is_leader, reverse=True)


def count_leaders(gateways):
    return sum(gateway.is_leader() for gateway in gateways)


def wait_until_ready(gateways, workers):
    """Waits until all the gateways, at the same time, have this many ready workers."""
    ready = ["ready"] * workers
    eventually(
        lambda: all(gateway.worker_values("state") == ready for gateway in gateways)
    )


def post_completion(gateway, key=API_KEY, tokens=2):
    body = {"model": "llm", "prompt": "Hi", "max_tokens": tokens}
    url = f"{gateway.url}/v1/completions"
    return requests.post(url, json=body, headers={"x-api-key": key})


def completion_status(gateway, key=API_KEY):
    return post_completion(gateway, key).status_code


def all_answer(gateways, key, status):
    return all(completion_status(gateway, key) == status for gateway in gateways)


def count_requests(gateway, outcome="completed"):
    return gateway.metric(f'usher_requests_total{{endpoint="llm",outcome="{outcome}"}}')


def count_ready_launches(gateways):
    """Counts the launches that these gateways ordered and saw become ready."""
    logs = [gateway.log.read_text() for gateway in gateways]
    return sum(log.count(" is ready after ") for log in logs)


def stop_as_leader(gateway, peers):
    """Stops a gateway once it leads and has `peers` peers. Returns its exit code."""
    eventually(lambda: gateway.is_leader() and gateway.scaling())
    eventually(lambda: len(gateway.peers()) == peers)
    return gateway.stop()


def test_a_killed_leader_is_replaced_with_no_double_launch_and_no_failed_request(
    cluster,
):
    leader, *others = cluster.start_three("min_workers = 2")
    wait_until_ready([leader, *others], 2)
    (kept_launch, _), (_, stopped_pid) = cluster.sidecars().items()
    for gateway in others:
        cluster.start_load(gateway)
    eventually(lambda: all(count_requests(gateway) for gateway in others))

    leader.process.kill()
    # Losing a worker gives the next leader something to launch.
    os.kill(stopped_pid, signal.SIGTERM)

    def is_replaced():
        sidecars = cluster.sidecars()
        new_launches = set(sidecars) - {kept_launch}
        return len(new_launches) == 1 and stopped_pid not in sidecars.values()

    seconds = seconds_until(is_replaced, interval=POLL_SECONDS)
    print(f"\nanother gateway had launched a worker {seconds:.1f} s after kill -9")
    wait_until_ready(others, 2)
    assert count_leaders(others) == 1
    assert kept_launch in cluster.sidecars()
    assert len(cluster.sidecars()) == 2
    # The scaler counts a launch as ready only at its next step.
    assert eventually(lambda: count_ready_launches(others)) == 1
    print(f"{cluster.finish_loads()} requests at the other two, none failed")

    # A leader that stops hands the workers on, and only the last gateway stops them.
    new_leader, last = leader_first(others)
    assert stop_as_leader(new_leader, peers=1) == 0
    assert len(cluster.sidecars()) == 2
    assert stop_as_leader(last, peers=0) == 0
    assert len(cluster.sidecars()) == 0


def test_a_followers_requests_halt_a_rollout_and_the_next_leader_keeps_it_halted(
    cluster,
):
    leader, *others = cluster.start_three("min_workers = 1")
    wait_until_ready([leader, *others], 1)
    # The new definition passes its trial, so only clients' requests can show its fault.
    faults = json.dumps({"fail_every": 2, "fail_status": 400})
    cluster.configure("min_workers = 1", ["--model", "new", "--faults", faults])
    for gateway in [leader, *others]:
        gateway.process.send_signal(signal.SIGHUP)

    def rollout_state(gateway):
        rollout = gateway.scaling()["groups"][0]["rollout"]
        return rollout and rollout["state"]

    def is_halted_after_more_requests():
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(completion_status, others * 8))
        return rollout_state(others[0]) == "halted"

    eventually(is_halted_after_more_requests)
    eventually(lambda: len(cluster.sidecars()) == 1)
    ((old_launch, old_pid),) = cluster.sidecars().items()
    leader.process.kill()
    os.kill(old_pid, signal.SIGTERM)
    eventually(lambda: set(cluster.sidecars()) - {old_launch})
    wait_until_ready(others, 1)
    new_leader, follower = leader_first(others)
    assert new_leader.workers()[0]["engine"]["model"] != "new"
    assert rollout_state(new_leader) == "halted"

    decision = {"endpoint": "llm", "group": "local", "action": "retry"}
    url = f"{follower.admin_url}/api/rollouts"
    eventually(lambda: requests.post(url, json=decision).status_code == 202)
    eventually(lambda: rollout_state(new_leader) == "proving")


def test_a_leader_that_was_frozen_launches_nothing(cluster):
    leader, *others = cluster.start_three("min_workers = 1")
    wait_until_ready([leader, *others], 1)
    [(first_launch, pid)] = cluster.sidecars().items()
    leader.process.send_signal(signal.SIGSTOP)
    # Without this worker, the leader wakes to a pool that is below its minimum.
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: set(cluster.sidecars()) - {first_launch})
    wait_until_ready(others, 1)
    sidecars_before = cluster.sidecars()
    log_length_before = len(leader.log.read_text())

    leader.process.send_signal(signal.SIGCONT)
    # A leader logs these words when another gateway has taken over.
    eventually(lambda: "this one only routes" in leader.log.read_text())
    wait_until_ready([leader], 1)
    assert completion_status(leader) == 200
    assert not leader.is_leader()
    assert cluster.sidecars() == sidecars_before
    # The log's line for a new launch has these words.
    assert " of group " not in leader.log.read_text()[log_length_before:]


def test_a_request_at_a_follower_wakes_the_pool_and_a_drain_fails_no_request(cluster):
    scaling = 'idle_after = "3s"\nscale_down_after = "2s"'
    leader, follower, other = cluster.start_three(scaling)
    eventually(follower.scaling)
    assert cluster.sidecars() == {}
    seconds = seconds_until(
        lambda: completion_status(follower) == 200, interval=POLL_SECONDS
    )
    print(f"\na follower's first request took {seconds:.1f} s from zero")
    eventually(lambda: cluster.sidecars() == {} and follower.workers() == [])

    # A drain at one gateway holds at all of them, and the leader replaces the worker.
    cluster.start_load(other, "--concurrency 4")
    eventually(lambda: count_requests(other))
    wait_until_ready([leader, follower, other], 1)
    [first_launch] = cluster.sidecars()
    follower.admin_command("drain", first_launch)
    eventually(
        lambda: (
            first_launch not in cluster.sidecars()
            and other.worker_values("state") == ["ready"]
        )
    )
    completed_before = count_requests(other)
    eventually(lambda: count_requests(other) > completed_before)
    cluster.finish_loads()


def test_a_follower_answers_starting_while_only_the_leader_has_the_new_worker(cluster):
    cluster.configure('idle_after = "10m"')
    leader = cluster.testbed.start_gateway()
    eventually(leader.is_leader)
    # The follower advertises an address where nothing listens, so no sidecar reaches
    # it. That prolongs the moment in which only the leader has the new worker.
    follower = cluster.testbed.start_gateway("--advertise", f"http://{free_address()}")
    eventually(follower.scaling)

    def refusal_code():
        body = {"endpoint": "llm", "api_key": API_KEY}
        reply = requests.post(f"{follower.url}/route/", json=body)
        return reply.json()["error"]["code"]

    assert refusal_code() == "starting"
    eventually(lambda: refusal_code() == "no_workers")
    [launch] = leader.scaling()["launches"]
    assert launch["state"] == "ready"
    # For 5 s after a worker is ready at the leader, followers still answer "starting".
    assert launch["seconds"] >= 5


def test_routing_goes_on_without_the_database_and_no_usage_is_lost(cluster, postgres):
    gateways = cluster.start_three("min_workers = 2")
    wait_until_ready(gateways, 2)
    secret = gateways[0].admin_command("keys", "create", "team")
    sidecars_before = cluster.sidecars()
    eventually(lambda: all_answer(gateways, secret, 200))
    for gateway in gateways:
        cluster.start_load(gateway)

    def store_up_metrics():
        return [gateway.metric("usher_store_up") for gateway in gateways]

    postgres.stop()
    try:
        outage_end = time.monotonic() + OUTAGE_SECONDS
        eventually(
            lambda: store_up_metrics() == [0] * 3 and count_leaders(gateways) == 0
        )
        while time.monotonic() < outage_end:
            statuses = [completion_status(gateway, secret) for gateway in gateways]
            assert statuses == [200] * 3
    finally:
        postgres.start()
    eventually(lambda: store_up_metrics() == [1] * 3)
    eventually(lambda: count_leaders(gateways) == 1)
    served = cluster.finish_loads()
    print(
        f"\n{served} requests around an outage of {OUTAGE_SECONDS:.0f} s, none failed"
    )
    assert cluster.sidecars() == sidecars_before

    def requests_in_usage():
        return sum(row["requests"] for row in gateways[1].admin("/api/usage"))

    def requests_in_metrics():
        return sum(
            count_requests(gateway, "completed") + count_requests(gateway, "cancelled")
            for gateway in gateways
        )

    eventually(lambda: requests_in_usage() == requests_in_metrics())


def test_keys_hold_everywhere_and_load_is_even(cluster):
    gateways = cluster.start_three()
    engines = [cluster.add_worker(gateways[0]) for _ in range(4)]
    wait_until_ready(gateways, 4)
    for gateway in gateways:
        cluster.start_load(gateway, "--rate 20", tokens=32)

    secret = gateways[0].admin_command("keys", "create", "team")
    eventually(lambda: all_answer(gateways, secret, 200))
    gateways[1].admin_command("keys", "revoke", "team")
    seconds = seconds_until(
        lambda: all_answer(gateways, secret, 401), interval=POLL_SECONDS
    )
    print(f"\na revoked key was refused everywhere after {seconds:.1f} s")

    def first_key_id(gateway):
        jwks = requests.get(f"{gateway.url}/.well-known/jwks.json").json()
        return jwks["keys"][0]["kid"]

    rotation = gateways[2].admin_command("keys", "rotate-signing-key", "--json")
    new_key_id = json.loads(rotation)["kid"]
    eventually(lambda: all(first_key_id(gateway) == new_key_id for gateway in gateways))

    def completed_by_engine():
        stats = [requests.get(f"{engine}/sim/stats").json() for engine in engines]
        return [engine_stats["completed"] for engine_stats in stats]

    eventually(lambda: sum(completed_by_engine()) >= 2000)
    cluster.finish_loads()
    completed = completed_by_engine()
    shares = [4 * count / sum(completed) for count in completed]
    print("shares of four equal workers:", " ".join(f"{share:.2f}" for share in shares))
    assert all(0.85 <= share <= 1.15 for share in shares)


def test_a_sidecar_that_knows_only_a_balancer_serves_every_gateway_and_outlasts_one(
    cluster,
):
    gateways = cluster.start_three()
    first, second, _ = gateways
    # The balancer connects from an address of its own. That is on loopback, so the
    # gateway still takes the sidecar's URL from its --listen, and never gets it wrong.
    with Forwarder(first.address, source_host="127.0.0.9") as balancer:
        engine = cluster.testbed.start_engine()
        sidecar = cluster.testbed.start_sidecar(balancer.url, engine.url)
        wait_until_ready(gateways, 1)
        # The hang keeps a request open while its gateway stops.
        requests.post(f"{engine.url}/sim/faults", json={"hang": True})
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(post_completion, first, tokens=9)
            stats_url = f"{engine.url}/sim/stats"
            eventually(lambda: requests.get(stats_url).json()["received"] == 1)
            first.process.terminate()
            eventually(lambda: requests.get(f"{first.url}/readyz").status_code == 503)
            requests.post(f"{engine.url}/sim/faults", json={})
            assert reply.result().ok
            assert first.process.wait(60) == 0
        eventually(lambda: "this gateway has gone" in sidecar.log.read_text())
        # The usage of that last request is in the store, though its gateway has gone.
        usage = eventually(lambda: second.admin("/api/usage"))
        assert usage[0]["completion_tokens"] == 9


def test_gateways_that_stop_together_take_their_workers_along(cluster):
    gateways = cluster.start_three("min_workers = 1")
    wait_until_ready(gateways, 1)
    for gateway in gateways:
        gateway.process.terminate()
    assert [gateway.process.wait(60) for gateway in gateways] == [0] * 3
    assert cluster.sidecars() == {}


def test_a_sqlite_state_moves_into_postgresql(cluster):
    folder = cluster.testbed.folder
    expected = json.loads((REPOSITORY / "tests/states/1.json").read_text())
    shutil.copyfile(REPOSITORY / "tests/states/1.db", folder / "usher.db")
    copy = [USHER, "state", "copy", "--from", "usher.db", "--to", cluster.state]
    subprocess.run(copy, cwd=folder, check=True)
    gateway = cluster.start_three()[0]
    jwks = requests.get(f"{gateway.url}/.well-known/jwks.json").json()
    assert jwks == expected["jwks"]
    assert gateway.admin("/api/keys") == with_new_fields(expected["keys"])
    assert gateway.admin("/api/usage") == with_new_columns(expected["usage"])

    # The password starts with "p@", which the URL escapes.
    with_wrong_password = cluster.state.replace("p%40", "x")
    serve = [USHER, "serve", "--state", with_wrong_password]
    refused = subprocess.run(serve, cwd=folder, capture_output=True, text=True)
    assert "password authentication failed" in refused.stderr
    assert PASSWORD_FRAGMENT not in refused.stderr


@pytest.fixture
def small_disk(tmp_path):
    """A file system of one megabyte."""
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode != 0:
        pytest.skip("no small disk can be mounted")
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_a_full_disk_stops_no_request(tmp_path, small_disk):
    with Testbed(tmp_path) as testbed:
        cluster = Cluster(testbed, small_disk / "usher.db")
        cluster.configure()
        gateway = testbed.start_gateway()
        cluster.add_worker(gateway)
        gateway.wait_for_workers(1)
        secret = gateway.admin_command("keys", "create", "team")
        filler = small_disk / "filler"
        subprocess.run(["dd", "if=/dev/zero", f"of={filler}"], capture_output=True)

        def create_key(number):
            body = {"name": f"{number:060}"}
            return requests.post(f"{gateway.admin_url}/api/keys", json=body)

        # The first keys still fit into space that the database already has.
        refusal = next(reply for reply in map(create_key, range(1000)) if not reply.ok)
        assert refusal.status_code == 503
        assert "disk is full" in refusal.text
        assert completion_status(gateway, secret) == 200

        # A restart needs no free space either.
        gateway.process.kill_group()
        gateway.start()
        gateway.wait_for_workers(1)
        assert completion_status(gateway, secret) == 200

        filler.unlink()
        assert create_key(1000).ok
        eventually(lambda: gateway.admin("/api/usage"))
