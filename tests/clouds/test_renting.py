"""usher rents the right machines, counts their true price and destroys them."""

import subprocess

import pytest
import requests

from harness import client
from harness.gateway import API_KEY, ENDPOINT
from harness.programs import USHER
from harness.wait import eventually
from renting import ENGINE, IMAGE, QUICK_TO_SHRINK, complete, group_table, write_config

PROMPT = {"model": ENDPOINT, "prompt": "Hello", "max_tokens": 5}


def test_the_cheapest_fitting_offer_serves_at_its_true_price(cloud, rent):
    # The group would pay far more than the offer costs, so the two cannot be confused.
    gateway = rent(price=5.0, command=[*ENGINE, "--first-token-delay", "1s"])
    gateway.wait_for_workers(1)
    [machine] = cloud.machines
    assert (machine.offer.gpu, machine.offer.is_trusted) == ("RTX 4090", True)
    assert machine.price == pytest.approx(0.31, abs=0.015)
    assert (machine.order.image, machine.order.gpus) == (IMAGE, 1)

    price = pytest.approx(machine.price)
    assert gateway.worker_values("price") == [price]
    assert gateway.status()["endpoints"][0]["price_per_hour"] == price
    assert gateway.scaling()["price_per_hour"] == price
    assert f"${machine.price:.2f}/h" in gateway.admin_command("status")

    reply = requests.post(
        f"{gateway.url}/v1/completions",
        json=PROMPT,
        headers={"authorization": f"Bearer {API_KEY}"},
    )
    assert reply.json()["usage"]["completion_tokens"] == 5
    [usage] = eventually(lambda: gateway.admin("/api/usage"))
    billed_seconds = usage["dollars"] / machine.price * 3600
    assert 0.99 <= billed_seconds <= reply.elapsed.total_seconds() + 0.5

    # The worker listens on no port, so its tickets lead to the gateway.
    ticket = gateway.ticket()
    assert ticket["url"].startswith(gateway.url)
    reply = client.call(f"{ticket['url']}/v1/completions", PROMPT, ticket["signature"])
    assert reply["usage"]["completion_tokens"] == 5

    assert gateway.stop() == 0
    assert cloud.rented() == []


def test_routing_goes_by_the_true_price(cloud, testbed):
    # The group that may pay more finds the cheaper machine.
    groups = group_table(cloud, name="cheap", price=5.0, min_workers=1)
    groups += group_table(cloud, name="dear", gpu="L40S", price=0.9, min_workers=1)
    write_config(testbed, groups)
    config = testbed.folder / "usher.toml"
    policy = '[[endpoints]]\npolicy = "cheapest"'
    config.write_text(config.read_text().replace("[[endpoints]]", policy))
    gateway = testbed.start_gateway()
    gateway.wait_for_workers(2)

    def completed():
        return {w["launch"].split("-")[0]: w["completed"] for w in gateway.workers()}

    # A few requests go to the dear worker all the same, to measure its speed.
    for _ in range(30):
        complete(gateway)
    eventually(lambda: sum(completed().values()) == 30)
    assert completed()["cheap"] > completed()["dear"]


def test_a_pool_grows_from_zero_and_destroys_only_its_own(cloud, testbed):
    cloud.add_bystanders(30)
    write_config(testbed, group_table(cloud), **QUICK_TO_SHRINK)
    gateway = testbed.start_gateway()
    assert eventually(lambda: complete(gateway)) == 5

    eventually(lambda: gateway.scaling()["launches"] == [])
    assert [machine.deleted_by for machine in cloud.machines] == ["account"]
    assert {machine.state for machine in cloud.bystanders} == {"running"}


def test_the_budget_counts_true_prices(cloud, testbed):
    # At the group's price of $0.50, the budget would be spent after two machines.
    group = group_table(cloud, command=[*ENGINE, "--slots", "1"], max_workers=8)
    write_config(testbed, group, max_price_per_hour=1.25, min_load=100_000)
    gateway = testbed.start_gateway()
    gateway.wait_for_workers(3)
    eventually(lambda: "max_price_per_hour" in gateway.scaling()["reason"])
    assert len(cloud.machines) == 3
    assert cloud.peak_price <= 1.25


@pytest.mark.parametrize(
    ("wishes", "gpu"),
    [
        ({"cuda": None, "secure": True}, "RTX 4090"),
        ({"gpu": "L40S", "gpu_memory": 48, "price": 1.0}, "L40S"),
    ],
    ids=["secure", "gpu_memory"],
)
def test_an_offer_has_to_meet_the_groups_wishes(cloud, rent, wishes, gpu):
    cloud.hold_boots()
    rent(**wishes)
    [machine] = eventually(cloud.rented)
    assert (machine.offer.gpu, machine.offer.is_trusted) == (gpu, True)


def test_several_gpus_are_priced_together(cloud, rent):
    gateway = rent(gpus_per_worker=2, price=0.7)
    gateway.wait_for_workers(1)
    [machine] = cloud.machines
    assert machine.order.gpus == 2
    assert gateway.worker_values("price") == [pytest.approx(machine.price)]


def test_calls_keep_to_the_clouds_rate_limits(cloud, rent):
    cloud.has_rate_limits = True
    gateway = rent(workers=2)
    gateway.wait_for_workers(2)
    assert gateway.stop() == 0
    assert cloud.rented() == []
    # On a busy machine one call arrives late, and the next then seems a little early.
    assert [action for action, seconds in cloud.hasty_calls if seconds > 0.8] == []


def test_check_lists_offers_and_rents_nothing(cloud, testbed):
    write_config(testbed, group_table(cloud), min_workers=1)
    command = [USHER, "check", "--offers"]
    output = subprocess.check_output(command, cwd=testbed.folder, text=True)
    assert "RTX 4090" in output
    assert "0.31" in output or "0.32" in output
    assert "H100" not in output
    assert {call.action for call in cloud.calls} == {"search"}
