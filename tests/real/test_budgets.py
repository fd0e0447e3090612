"""Budgets hold across gateways that share a real PostgreSQL, and across a handover.

The tests print how many requests were served, which `pytest -s` shows.
"""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from harness.gateway import API_KEY, ENDPOINT
from harness.testbed import bare_engine_table
from harness.wait import eventually

# Each request has a prompt of 3 tokens and this many of output, which makes 100.
OUTPUT_TOKENS = 97


def ask(gateway, key):
    body = {"model": ENDPOINT, "prompt": "one two three", "max_tokens": OUTPUT_TOKENS}
    headers = {"authorization": f"Bearer {key}"}
    url = f"{gateway.url}/v1/completions"
    return requests.post(url, json=body, headers=headers, timeout=60).status_code


def configure(testbed, budget_for, step, top=""):
    engine = testbed.start_engine(
        "--slots", 256, "--per-request", "0ms", "--step", step
    )
    team = f'[[teams]]\nname = "search"\ntokens_per_day = {100 * budget_for}\n'
    testbed.write_config(bare_engine_table(engine.url) + team, top=top)


def team_tokens(gateway):
    return gateway.admin("/api/spend")["teams"][0]["today"]["tokens"]


@pytest.mark.parametrize(
    ("budget_for", "offered", "step"),
    [(10, 60, "1ms"), (10, 60, "40ms"), (100, 300, "5ms")],
)
def test_three_gateways_keep_to_one_budget(
    testbed, postgres, budget_for, offered, step
):
    configure(testbed, budget_for, step, top=f'state = "{postgres.new_database()}"')
    gateways = [testbed.start_gateway() for _ in range(3)]
    key = gateways[0].admin_command("keys", "create", "small", "--team", "search")
    for gateway in gateways:
        gateway.wait_for_workers(1)
        eventually(lambda each=gateway: len(each.peers()) == 2)
        eventually(lambda each=gateway: len(each.admin("/api/keys")) == 2)

    with ThreadPoolExecutor(offered) as pool:
        asked = pool.map(lambda index: ask(gateways[index % 3], key), range(offered))
        statuses = list(asked)
    served = statuses.count(200)
    print(f"{served} of {offered} requests were served on a budget for {budget_for}")
    assert set(statuses) == {200, 429}
    assert budget_for <= served <= budget_for * 1.1 + 4

    for gateway in gateways:
        eventually(lambda each=gateway: team_tokens(each) == 100 * served)
        assert (ask(gateway, key), ask(gateway, API_KEY)) == (429, 200)
    [row] = gateways[1].admin("/api/usage?team=search&by=month")
    assert (row["team"], row["requests"]) == ("search", served)


def test_open_requests_hold_their_budget_through_a_handover(testbed):
    configure(testbed, budget_for=5, step="60ms")
    gateway = testbed.start_gateway()
    gateway.wait_for_workers(1)
    key = gateway.admin_command("keys", "create", "small", "--team", "search")
    with ThreadPoolExecutor(15) as pool:
        before = [pool.submit(ask, gateway, key) for _ in range(5)]
        eventually(lambda: gateway.worker_values("in_flight") == [5])
        gateway.process.send_signal(signal.SIGUSR2)
        eventually(lambda: gateway.status()["gateway"]["pid"] != gateway.process.pid)
        after = [pool.submit(ask, gateway, key) for _ in range(10)]
        assert [each.result() for each in before] == [200] * 5
        assert [each.result() for each in after] == [429] * 10
    assert team_tokens(gateway) == 500
