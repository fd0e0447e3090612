"""A host behind real NAT serves vLLM through a tunnel, also after its link has failed.

The gateway and the tests' clients are on the network's `server`. vLLM and the sidecars
are on its `home` host, to which no connection can be opened from outside.

The tests also print times that they measure, which `pytest -s` shows.
"""

import re
import shutil

import pytest

from apis import CHAT
from clients import Client
from harness.gateway import API_KEY, ENDPOINT, JOIN_TOKEN, QUICK_START_FLAGS
from harness.namespaces import NatNetwork, why_nat_is_unavailable
from harness.processes import MARKER_VARIABLE
from harness.procfs import listening_ports, process_tree
from harness.testbed import Testbed
from harness.wait import eventually, seconds_until
from servers import Vllm

TOKENS = 8
# The manual promises that a dead link is noticed within this time.
NOTICE_SECONDS = 5
# The fresh host has a shell, curl, and these few of coreutils' programs.
FRESH_HOST_PROGRAMS = ["sh", "curl", "chmod", "mv", "rm", "sha256sum"]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """The owner of the network and of vLLM, which all the tests share."""
    if reason := why_nat_is_unavailable():
        pytest.skip(f"the tunnel behind NAT: {reason}")
    with Testbed(tmp_path_factory.mktemp("nat")) as testbed:
        yield testbed


@pytest.fixture(scope="module")
def network(hosts):
    return NatNetwork(hosts)


@pytest.fixture(scope="module")
def vllm(hosts, network):
    """A running vLLM, with the `answer` that it gives when nothing is in between."""
    with network.home.entered():
        vllm = Vllm(hosts).start().wait_until_ready()
        reply = Client(vllm.url, "none", vllm.model).send(CHAT, TOKENS, stream=False)
    vllm.answer = CHAT.text(reply.json())
    return vllm


@pytest.fixture
def gateway(testbed, network, vllm):
    """A running gateway. The test that takes it runs on the gateway's host."""
    with network.server.entered():
        address = f"{network.SERVER_IP}:8080"
        yield testbed.start_gateway(*QUICK_START_FLAGS, address=address)
    network.restore()


def join_by_the_printed_line(testbed, network, gateway, vllm, token=JOIN_TOKEN):
    """Runs the gateway's line on the home host, as a user who has only curl would."""
    printed = eventually(lambda: re.search(r".*sha256sum.*\n", gateway.log.read_text()))
    line = printed[0].replace("<token>", token)
    line = line.replace("http://127.0.0.1:8000", vllm.url)

    programs = testbed.folder / "bin"
    home_folder = testbed.folder / "home"
    for folder in [programs, home_folder]:
        folder.mkdir()
    for name in FRESH_HOST_PROGRAMS:
        (programs / name).symlink_to(shutil.which(name))
    # The marker stays, so that the testbed can find and end the sidecar.
    run_alone = (
        f'exec env -i PATH="$1" {MARKER_VARIABLE}="${MARKER_VARIABLE}" sh -c "$2"'
    )
    with network.home.entered():
        return testbed.start(
            "sh", "-c", run_alone, "sh", programs, line, folder=home_folder
        )


def assert_serves(gateway, vllm):
    """Checks the proxy and tickets, plain and streamed, against vLLM's own answer."""
    proxy = Client(gateway.url, API_KEY, ENDPOINT)

    def by_ticket():
        ticket = gateway.ticket(cost=TOKENS)
        assert ticket["url"].startswith(gateway.url)
        return Client(ticket["url"], ticket["signature"], ENDPOINT)

    for new_client in [lambda: proxy, by_ticket]:
        plain = new_client().send(CHAT, TOKENS, stream=False)
        assert plain.error is None, plain
        assert CHAT.text(plain.json()) == vllm.answer
        streamed = new_client().send(CHAT, TOKENS, stream=True)
        assert streamed.error is None and CHAT.is_whole(streamed.events()), streamed
        assert CHAT.streamed_text(streamed.documents()) == vllm.answer


def test_a_fresh_host_joins_by_the_printed_line_and_outlives_its_address(
    testbed, network, gateway, vllm
):
    shell = join_by_the_printed_line(testbed, network, gateway, vllm)
    gateway.wait_for_workers(1)
    [worker] = gateway.workers()
    assert worker["tunnel"] and worker["engine"]["backend"] == "vllm"
    for pid in process_tree(shell.pid):
        assert listening_ports(pid) == set()
    assert_serves(gateway, vllm)

    def both_ends_have_noticed():
        has_sidecar_noticed = "a tunnel has closed" in shell.log.read_text()
        return has_sidecar_noticed and "ready" not in gateway.worker_values("state")

    network.cut()
    seconds = seconds_until(both_ends_have_noticed, interval=0.02)
    print(f"both ends noticed the cut within {seconds:.1f} s")
    assert seconds <= NOTICE_SECONDS
    # The cut lasts until a new dial has been lost too.
    eventually(lambda: "no gateway answers" in shell.log.read_text())

    network.change_addresses()
    network.restore()
    seconds = seconds_until(
        lambda: gateway.worker_values("state") == ["ready"], interval=0.02
    )
    print(f"the worker was back {seconds:.1f} s after its link")
    assert gateway.worker_values("id") == [worker["id"]]
    assert_serves(gateway, vllm)


def test_the_printed_line_runs_nothing_with_a_wrong_token(
    testbed, network, gateway, vllm
):
    shell = join_by_the_printed_line(testbed, network, gateway, vllm, token="wrong")
    assert shell.wait(60) != 0
    assert "401" in shell.log.read_text()
    assert list((testbed.folder / "home").iterdir()) == []


def test_a_sidecar_that_cannot_be_reached_opens_a_tunnel_by_itself(
    testbed, network, gateway, vllm
):
    with network.home.entered():
        # This is a sidecar's default address, and the home host has no other network.
        testbed.new_sidecar(gateway.url, vllm.url, address="0.0.0.0:9001").start()
    gateway.wait_for_workers(1)
    assert gateway.worker_values("tunnel") == [True]
    assert_serves(gateway, vllm)
