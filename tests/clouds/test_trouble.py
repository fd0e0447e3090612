"""usher copes with a wrong config, a failing cloud and its own death."""

import pytest

from harness.ports import free_address
from harness.testbed import simulated_engine_command
from harness.wait import eventually
from injected import Fault
from mock_cloud import ACCOUNT_KEY
from renting import HIGHEST_PRICE, complete, group_table, write_config
from vast import Vast

only_vast = pytest.mark.parametrize("cloud", [Vast], ids=["vast"], indirect=True)
# This group is dearer than the rented one, so it is the scaler's second choice.
NEXT_GROUP = f"""
    [[endpoints.groups]]
    name = "next"
    provider = "process"
    command = {simulated_engine_command()}
    price = 9.0
    max_workers = 1
"""


@pytest.mark.parametrize(
    ("trouble", "expected_words"),
    [
        ("wrong key", "api_key"),
        ("empty balance", "balance"),
        ("no such GPU", "no offer"),
        ("too low a price", "no offer"),
        ("unreachable cloud", "reach"),
    ],
)
def test_bad_input_is_explained_and_the_next_group_serves(
    cloud, testbed, trouble, expected_words
):
    cloud.has_credit = trouble != "empty balance"
    changes = {
        "wrong key": {"api_key": "a-key-that-was-revoked"},
        "no such GPU": {"gpu": "RTX 9090"},
        "too low a price": {"price": 0.15},
        "unreachable cloud": {"api_url": f"http://{free_address()}"},
    }
    groups = group_table(cloud, **changes.get(trouble, {})) + NEXT_GROUP
    write_config(testbed, groups, min_workers=1)
    gateway = testbed.start_gateway()
    gateway.wait_for_workers(1)
    assert complete(gateway) == 5
    assert cloud.machines == []

    sentence = gateway.scaling()["groups"][0]["last_failure"]
    assert expected_words in sentence.lower()
    assert len(sentence) < 250 and not set(sentence) & set("\n{}<>")
    status = gateway.admin_command("status")
    assert sentence in " ".join(status.split())
    assert ACCOUNT_KEY not in status and "revoked" not in status


def test_a_lost_reply_makes_exactly_one_machine(cloud, rent):
    cloud.add_bystanders(30)
    cloud.faults.order(Fault.LOST_REPLY)
    cloud.faults.order(Fault.LAGGING_LIST)
    gateway = rent()
    gateway.wait_for_workers(1)
    # The worker may join before the list has its machine, and so before its price.
    [machine] = cloud.machines
    eventually(lambda: gateway.worker_values("price") == [pytest.approx(machine.price)])
    assert complete(gateway) == 5
    assert gateway.stop() == 0
    assert (len(cloud.calls_to("create")), cloud.rented()) == (1, [])


@pytest.mark.parametrize(
    "fault", [Fault.LOST_REQUEST, Fault.OFFER_GONE, Fault.RATE_LIMIT]
)
def test_a_create_that_made_nothing_is_followed_by_another(cloud, rent, fault):
    def strike_the_first_create(call):
        if call.action == "create" and not cloud.faults.struck:
            cloud.faults.order(fault)

    cloud.before_call = strike_the_first_create
    rent().wait_for_workers(1)
    assert (cloud.faults.struck[fault], len(cloud.machines)) == (1, 1)


def test_a_broken_host_is_given_up(cloud, rent):
    cloud.faults.order(Fault.BROKEN_HOST)
    gateway = rent()
    gateway.wait_for_workers(1)
    broken, working = cloud.machines
    eventually(lambda: cloud.rented() == [working])
    assert gateway.scaling()["groups"][0]["last_failure"]
    # Only Vast.ai lets a customer choose the host. This one has the next offer too.
    if cloud.name == "vast":
        assert working.offer.host != broken.offer.host


def test_an_engine_that_fails_is_destroyed_and_its_output_shown(cloud, rent):
    gateway = rent(
        command=["sh", "-c", "echo CUDA ran out of memory; exit 1", "{port}"]
    )
    output = eventually(lambda: gateway.scaling()["groups"][0]["last_output"])
    assert "CUDA ran out of memory" in output
    eventually(lambda: cloud.machines[0].deleted_by)


@pytest.mark.parametrize("fault", [Fault.FAILED_PAGE, Fault.UNKNOWN_STATE])
def test_a_bad_list_costs_no_worker(cloud, rent, fault):
    cloud.add_bystanders(30)
    cloud.lag_seconds = 0

    def spoil_second_pages(call):
        if call.query.keys() & {"after_token", "cursor"}:
            cloud.faults.order(fault)

    gateway = rent()
    gateway.wait_for_workers(1)
    cloud.before_call = spoil_second_pages
    # A new gateway lists at once. By its second list, it has acted on the first.
    gateway.process.kill_group()
    gateway.start()
    eventually(lambda: cloud.faults.struck[fault] >= 2)
    gateway.wait_for_workers(1)
    assert [machine.state for machine in cloud.machines] == ["running"]


@pytest.mark.parametrize("change", ["stopped", "dearer"])
def test_a_machine_that_the_cloud_changes_is_replaced(cloud, rent, change):
    gateway = rent()
    gateway.wait_for_workers(1)
    [machine] = cloud.machines
    if change == "stopped":
        # Its disk is still paid for.
        machine.halt("stopped")
    else:
        machine.price = 2 * HIGHEST_PRICE
    eventually(lambda: machine.deleted_by == "account" and cloud.rented())
    gateway.wait_for_workers(1)


def test_a_failed_destroy_is_repeated(cloud, rent):
    gateway = rent()
    gateway.wait_for_workers(1)
    cloud.faults.order(Fault.FAILED_DELETE)
    assert gateway.stop() == 0
    assert cloud.rented() == []


def test_a_gateway_killed_during_a_create_adopts_the_machine(cloud, testbed):
    write_config(testbed, group_table(cloud), min_workers=1)
    gateway = testbed.new_gateway()
    cloud.before_call = lambda call: call.action == "create" and gateway.process.kill()
    gateway.start().process.wait(120)
    [machine] = eventually(cloud.rented)

    gateway.start().wait_for_workers(1)
    eventually(lambda: gateway.worker_values("price") == [pytest.approx(machine.price)])
    assert cloud.machines == [machine]


def test_a_create_that_was_sent_late_counts_after_a_kill(cloud, testbed):
    write_config(testbed, group_table(cloud), min_workers=1, max_price_per_hour=0.55)
    gateway = testbed.new_gateway()
    cloud.hold_boots()
    cloud.faults.order(Fault.LAGGING_LIST)

    def delay_the_create_and_then_kill(call):
        if call.action != "create" or cloud.machines:
            return
        earlier = cloud.calls_to("create")
        # The 429s last until `list_lag` has passed since the gateway's decision.
        if not earlier or call.time < earlier[0].time + cloud.lag_seconds + 1:
            cloud.faults.order(Fault.RATE_LIMIT)
        else:
            gateway.process.kill()

    cloud.before_call = delay_the_create_and_then_kill
    gateway.start().process.wait(120)
    [machine] = eventually(cloud.rented)
    gateway.start()
    price = pytest.approx(machine.price)
    eventually(lambda: gateway.scaling()["price_per_hour"] == price)
    assert cloud.machines == [machine]


def test_a_group_that_left_the_config_is_destroyed(cloud, rent, testbed):
    gateway = rent()
    gateway.wait_for_workers(1)
    gateway.process.kill_group()
    # The state holds no key, so the gateway has to find it in the other group.
    write_config(testbed, group_table(cloud, name="other"))
    gateway.start()
    eventually(lambda: cloud.machines[0].deleted_by == "account")


@only_vast
def test_a_spent_search_quota_is_explained(cloud, rent):
    cloud.searches_left = 0
    gateway = rent()
    sentence = eventually(lambda: gateway.scaling()["groups"][0]["last_failure"])
    assert "quota" in sentence
