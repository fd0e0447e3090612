"""Gateways of two versions share one PostgreSQL database, as during a rolling upgrade.

"Old" is the last release, and "new" is the binary under test. The leader is the one
gateway that launches and stops workers, and the others are followers. A launch is one
worker that the leader has started.
"""

import pytest

from calls import assert_serves, assert_whole, post_completion, usage_total
from harness.testbed import simulated_engine_command
from harness.wait import eventually


@pytest.mark.parametrize(
    ("leader_version", "follower_version"),
    [("old", "new"), ("new", "old")],
    ids=["old leads", "new leads"],
)
def test_two_versions_share_the_work_and_hand_over(
    testbed, binaries, postgres, leader_version, follower_version
):
    tables = f"""
        scaling = {{ benchmark = false }}
        [[endpoints.groups]]
        name = "local"
        provider = "process"
        command = {simulated_engine_command()}
        price = 1.5
        max_workers = 1
    """
    testbed.write_config(tables, top=f'state = "{postgres.new_database()}"')
    leader = testbed.start_gateway(binary=binaries[leader_version])
    eventually(leader.is_leader)
    follower = testbed.start_gateway(binary=binaries[follower_version])

    # Each gateway sees the other as its peer.
    for gateway, other in [(leader, follower), (follower, leader)]:
        [peer] = eventually(gateway.peers)
        assert peer["id"] == other.status()["gateway"]["id"]
    assert follower.status()["gateway"]["role"] == "follower"

    # A request that waits at the follower makes the leader launch a worker.
    assert eventually(follower.scaling)["launches"] == []
    assert_whole(post_completion(follower.url))
    sidecars = testbed.launched_sidecars()
    [launch_id] = sidecars
    for gateway in [leader, follower]:
        gateway.wait_for_workers(1)
        assert_serves(gateway)

    # The follower shows the leader's scaling status.
    def has_ready_launch(gateway):
        launches = gateway.scaling()["launches"]
        states = {launch["id"]: launch["state"] for launch in launches}
        return states == {launch_id: "ready"}

    eventually(lambda: has_ready_launch(leader) and has_ready_launch(follower))
    scaling = follower.scaling()
    assert scaling["price_per_hour"] == 1.5
    assert scaling["decisions"]
    [group] = scaling["groups"]
    assert (group["name"], group["launched"]) == ("local", 1)

    # Keys and usage are shared.
    secret = follower.admin_command("keys", "create", "team")
    eventually(lambda: post_completion(leader.url, secret).status_code == 200)
    # One request woke the pool, `assert_serves` sent two to each gateway, and one
    # succeeded with the new key. Refused requests are not usage.
    for gateway in [leader, follower]:
        eventually(lambda gateway=gateway: usage_total(gateway, "requests") == 6)

    # The follower takes over, and keeps the worker.
    assert leader.stop() == 0
    eventually(lambda: follower.is_leader() and follower.scaling())
    eventually(lambda: has_ready_launch(follower))
    assert_serves(follower)
    assert follower.scaling()["launches"][0]["outdated"] is False
    assert testbed.launched_sidecars() == sidecars
