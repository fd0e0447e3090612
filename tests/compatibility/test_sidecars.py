"""A gateway of one version works with a sidecar of the other."""

import pytest
import requests

from calls import TOKENS, assert_whole, post_completion, spend, usage_total
from harness.gateway import QUICK_START_FLAGS
from harness.wait import eventually

pytestmark = pytest.mark.parametrize(
    ("gateway_version", "sidecar_version"),
    [("old", "new"), ("new", "old")],
    ids=["old gateway, new sidecar", "new gateway, old sidecar"],
)


@pytest.fixture
def gateway(testbed, binaries, gateway_version):
    return testbed.start_gateway(*QUICK_START_FLAGS, binary=binaries[gateway_version])


@pytest.fixture
def engine(testbed):
    return testbed.start_engine("--api", "openai")


@pytest.fixture
def join(testbed, binaries, sidecar_version, gateway, engine):
    """A function that starts the sidecar with flags, and waits until it is ready."""

    def join(*flags):
        binary = binaries[sidecar_version]
        sidecar = testbed.start_sidecar(gateway.url, engine.url, *flags, binary=binary)
        gateway.wait_for_workers(1)
        return sidecar

    return join


@pytest.mark.parametrize("mode", ["direct", "relay", "tls"])
def test_tickets_and_the_proxy_work_and_are_counted(testbed, gateway, join, mode):
    flags = [] if mode == "direct" else [f"--{mode}"]
    sidecar = join("--name", "one", "--slots", 3, "--price", 2, *flags)
    [worker] = gateway.workers()
    assert worker["engine"]["slots"] == 3
    assert worker["price"] == 2
    expected_url = {
        "direct": sidecar.url,
        "relay": f"{gateway.url}/w/{worker['id']}",
        "tls": f"https://{sidecar.address}",
    }
    authority = testbed.folder / "ca.pem"
    authority.write_text(requests.get(f"{gateway.url}/ca.pem").text)

    for stream in [False, True]:
        ticket = gateway.ticket()
        assert ticket["url"].rstrip("/") == expected_url[mode]
        assert_whole(spend(ticket, stream=stream, verify=authority))
        assert spend(ticket, verify=authority).status_code == 401
        assert_whole(post_completion(gateway.url, stream=stream))

    # Each of the two rounds served one ticket and one proxied request.
    eventually(lambda: usage_total(gateway, "requests") == 4)
    assert usage_total(gateway, "completion_tokens") == 4 * TOKENS
    assert gateway.worker_values("completed") == [4]
    assert gateway.worker_values("in_flight") == [0]


def test_the_gateway_sees_the_engine_fail_and_recover(gateway, engine, join):
    join()
    engine.process.kill_group()
    eventually(lambda: gateway.worker_values("state") == ["unhealthy"])
    engine.start()
    gateway.wait_for_workers(1)
    assert_whole(spend(gateway.ticket()))


def test_a_drain_at_the_gateway_reaches_the_sidecar_and_can_be_undone(gateway, join):
    sidecar = join()
    [worker_id] = gateway.worker_values("id")

    gateway.admin_command("drain", worker_id)
    assert gateway.worker_values("state") == ["draining"]
    eventually(lambda: "an operator has drained it" in sidecar.log.read_text())

    gateway.admin_command("drain", "--undo", worker_id)
    gateway.wait_for_workers(1)
    assert_whole(spend(gateway.ticket()))


def test_a_stopping_sidecar_finishes_its_request_and_leaves(gateway, engine, join):
    sidecar = join()
    ticket = gateway.ticket()
    # This many tokens keep the stream open for a second or two.
    reply = spend(ticket, stream=True, tokens=100)
    sidecar.process.terminate()

    assert_whole(reply)
    assert sidecar.process.wait(60) == 0
    # A sidecar that merely fell silent would stay in the pool for a minute.
    eventually(lambda: gateway.workers() == [], timeout=30)
    eventually(lambda: usage_total(gateway, "completion_tokens") == 100)
