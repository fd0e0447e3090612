"""Usage equals what the engine has served, whatever happens between it and the store.

The drills check the same under short random faults. These faults are longer, or need
several things to go wrong at once. The issuer of a request is the gateway that gave it
its ticket, and an orphan is a request whose issuer has gone.
"""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.books import LAG_SECONDS, SAVE_USAGE_SECONDS, Bill, read_bills
from harness.client import call
from harness.forwarder import Forwarder
from harness.gateway import API_KEY, JOIN_TOKEN
from harness.ports import free_address
from harness.testbed import bare_engine_table
from harness.wait import comes_true, eventually

FAST_ENGINE = "--api openai --step 1ms --per-request 0 --per-prefill-token 0".split()
BODY = {"prompt": "one two three", "max_tokens": 4}
STATIC_TOKEN = "the-static-token-of-the-sidecar"
# The most finished requests that a worker's journal keeps.
JOURNAL_LENGTH = 8192


def spend(ticket):
    return call(f"{ticket['url']}/v1/completions", BODY, ticket["signature"])


def served_by(engine):
    stats = call(f"{engine.url}/sim/stats")
    return Bill(stats["completed"], stats["prompt_tokens"], stats["output_tokens"])


def billed_at(*gateways):
    # A gateway saves its own usage before it answers, so the last one has it all.
    bills = [read_bills(gateway) for gateway in gateways][-1]
    return sum(bills.values(), Bill())


def count_completed(gateway):
    return gateway.metric_sum("usher_requests_total", '"completed"')


def have_one_more_billed(gateway):
    gateway.wait_for_workers(1)
    before = count_completed(gateway)

    # A gateway that has only just come back may still lose a request to another.
    def is_billed():
        spend(gateway.ticket())
        return comes_true(lambda: count_completed(gateway) > before, 8)

    eventually(is_billed, 30)


def assert_true_books(engine, *gateways):
    """Has each gateway bill one more request, and then compares the books.

    A gateway bills in order, so it has seen any repeat of an earlier request by then.
    """
    for gateway in gateways:
        have_one_more_billed(gateway)
    comes_true(lambda: billed_at(*gateways).requests >= served_by(engine).requests, 30)
    assert billed_at(*gateways) == served_by(engine)


def restart(gateway):
    gateway.process.kill_group()
    gateway.start()
    gateway.wait_until_up()


@pytest.fixture
def engine(testbed):
    return testbed.start_engine(*FAST_ENGINE)


@pytest.fixture
def gateway(testbed):
    testbed.write_config(top='state = "usher.db"')
    return testbed.start_gateway()


@pytest.fixture
def two_gateways(testbed, postgres, engine):
    """Gateways A and B on PostgreSQL. Their sidecar also has a dead `--gateway`.

    That one acknowledges nothing, so the sidecar's journal keeps every request.
    """
    testbed.write_config(top=f'state = "{postgres.new_database()}"')
    gateways = [testbed.start_gateway(), testbed.start_gateway()]
    testbed.start_sidecar(gateways[0].url, engine.url, "--gateway", free_address())
    for gateway in gateways:
        gateway.wait_for_workers(1)
    return gateways


def test_a_partition_of_a_minute_bills_nothing_twice(testbed, gateway, engine):
    link = testbed.enter_context(Forwarder(gateway.address))
    testbed.start_sidecar(link.url, engine.url)
    gateway.wait_for_workers(1)
    tickets = [gateway.ticket() for _ in range(12)]
    link.stall_answers()
    for ticket in tickets:
        spend(ticket)
    eventually(lambda: count_completed(gateway) == 12)
    link.cut(reset=True)
    gateway.wait_for_workers(0)
    link.restore()
    assert_true_books(engine, gateway)


@pytest.mark.parametrize("flow", ["proxy", "relay"])
def test_an_answer_that_is_lost_after_its_report_is_not_billed(
    testbed, gateway, engine, flow
):
    link = testbed.enter_context(Forwarder(free_address()))
    flags = ["--relay", "--advertise", link.url]
    testbed.new_sidecar(gateway.url, engine.url, *flags, address=link.target).start()
    gateway.wait_for_workers(1)
    proxy = {"url": gateway.url, "signature": API_KEY}
    link.stall_answers()
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(spend, proxy if flow == "proxy" else gateway.ticket())
        eventually(lambda: gateway.worker_values("completed") == [1])
        link.cut(reset=False)
        link.restore()
        assert answer.exception().code == 502
    have_one_more_billed(gateway)
    assert billed_at(gateway) == Bill(1, 3, 4)


def test_a_restart_beside_a_dead_gateway_bills_nothing_twice(two_gateways, engine):
    first, second = two_gateways
    for _ in range(10):
        spend(second.ticket())
    eventually(lambda: count_completed(second) == 10)
    second.stop()
    sidecar_log = next(second.log.parent.glob("*sidecar.log"))
    eventually(lambda: "this gateway has gone" in sidecar_log.read_text())
    restart(second)
    assert_true_books(engine, first, second)


@pytest.mark.parametrize("victim", [0, 1], ids=["given", "listed"])
@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"]
)
def test_orphans_are_billed_once_though_their_issuer_returns(
    two_gateways, engine, victim, fault
):
    issuer, other = two_gateways[victim], two_gateways[1 - victim]
    tickets = [issuer.ticket() for _ in range(10)]
    issuer.process.send_signal(fault)
    for ticket in tickets:
        spend(ticket)
    eventually(lambda: billed_at(other) == served_by(engine), 40)
    if fault == signal.SIGKILL:
        restart(issuer)
    else:
        # Its socket still holds reports of those requests.
        issuer.process.send_signal(signal.SIGCONT)
    assert_true_books(engine, other, issuer)


def test_an_outage_that_overflows_the_journal_loses_nothing(testbed, gateway, engine):
    sidecar = testbed.start_sidecar(
        gateway.url, engine.url, "--static-token", STATIC_TOKEN
    )
    gateway.wait_for_workers(1)
    gateway.stop()
    stage = testbed.run_load(
        *["--url", sidecar.url, "--backend", "openai", "--static-token", STATIC_TOKEN],
        *["--requests", JOURNAL_LENGTH + 300, "--concurrency", 16, "--no-stream"],
        *["--input-tokens", 2, "--max-tokens", 1],
    )
    assert stage["completed"] > JOURNAL_LENGTH
    restart(gateway)
    assert_true_books(engine, gateway)


def start_stopping_with_unbilled_usage(testbed, gateway, engine):
    """Returns a sidecar that has had SIGTERM, and whose gateway has been killed."""
    sidecar = testbed.start_sidecar(gateway.url, engine.url)
    gateway.wait_for_workers(1)
    tickets = [gateway.ticket() for _ in range(3)]
    gateway.process.kill_group()
    for ticket in tickets:
        spend(ticket)
    sidecar.process.terminate()
    eventually(lambda: "draining" in sidecar.log.read_text())
    return sidecar


def test_a_stopping_sidecar_waits_for_its_gateway_to_restart(testbed, gateway, engine):
    sidecar = start_stopping_with_unbilled_usage(testbed, gateway, engine)
    time.sleep(3)
    restart(gateway)
    assert sidecar.process.wait(60) == 0
    assert billed_at(gateway) == served_by(engine)
    assert "usage is lost" not in sidecar.log.read_text()


def test_a_launched_sidecar_reports_its_usage_after_a_second_signal(
    testbed, gateway, engine
):
    link = testbed.enter_context(Forwarder(gateway.address))
    sidecar = testbed.start_sidecar(link.url, engine.url, "--launch=launched")
    gateway.wait_for_workers(1)
    ticket = gateway.ticket()
    link.cut(reset=True)
    spend(ticket)
    sidecar.process.terminate()
    eventually(lambda: "draining" in sidecar.log.read_text())
    sidecar.process.terminate()
    link.restore()
    assert sidecar.process.wait(60) == 0
    assert billed_at(gateway) == served_by(engine)


def test_a_sidecar_that_stops_without_its_gateway_logs_the_loss(
    testbed, gateway, engine
):
    sidecar = start_stopping_with_unbilled_usage(testbed, gateway, engine)
    sidecar.process.wait(60)
    [line] = [line for line in sidecar.log.open() if "usage is lost" in line]
    assert "ERROR" in line
    assert "requests=3" in line


@pytest.mark.parametrize("has_sidecar", [False, True], ids=["bare", "sidecar"])
def test_a_killed_gateway_loses_only_what_ended_since_its_last_save(
    testbed, engine, has_sidecar
):
    tables = "" if has_sidecar else bare_engine_table(engine.url)
    testbed.write_config(tables, top='state = "usher.db"')
    gateway = testbed.start_gateway()
    if has_sidecar:
        testbed.start_sidecar(gateway.url, engine.url)
    gateway.wait_for_workers(1)
    may_lose_seconds = SAVE_USAGE_SECONDS + LAG_SECONDS
    ends = []
    # Nothing asks for the usage meanwhile, since that would save it.
    while not ends or ends[-1] < ends[0] + 2.5 * may_lose_seconds:
        spend(gateway.ticket())
        ends.append(time.monotonic())
        time.sleep(0.02)
    restart(gateway)
    gateway.wait_for_workers(1)

    safe = sum(end < ends[-1] - may_lose_seconds for end in ends)
    count = billed_at(gateway).requests
    assert safe <= count <= len(ends)
    assert billed_at(gateway) == Bill(count, 3 * count, 4 * count)


def test_a_false_report_overflows_nothing_and_stays_on_its_endpoint(testbed, engine):
    other = f'[[endpoints]]\nname = "other"\n{bare_engine_table(engine.url)}'
    testbed.write_config(other, top='state = "usher.db"')
    gateway = testbed.start_gateway()
    gateway.wait_for_workers(1)
    join = {"protocol": 1, "endpoint": "llm", "worker": "w", "claim": "secret"}
    join |= {"listen": free_address(), "relay": False, "price": 10**6}
    joined = call(f"{gateway.url}/workers/join", join, JOIN_TOKEN)

    def finished(number, issuer):
        counts = "prompt_tokens cached_tokens output_tokens output_limit quiet_tokens"
        times = "waited_us first_output_us ran_us quiet_us"
        measure = dict.fromkeys(counts.split(), 2**32 - 1)
        measure |= dict.fromkeys(times.split(), 2**64 - 1)
        measure |= {"batch": [0, -1, 3e38][number % 3], "read_alone": True}
        names = {"ticket": f"{number:032x}", "key": "app", "issuer": issuer}
        return {"number": number, "outcome": "completed", "measure": measure, **names}

    for report_number, numbers in enumerate([range(1, 100), [2**64 - 1]], start=1):
        report = {
            "number": report_number,
            "condition": {"state": "ready", "reason": ""},
            "engine": None,
            "max_waiting": 2**32 - 1,
            "foreign": 2**32 - 1,
            "open": [],
            "finished": [finished(number, joined["gateway"]) for number in numbers],
            "bequeathed": [finished(1, f"gateway-{index}") for index in range(1000)],
        }
        answer = call(f"{gateway.url}/workers/w/report", report, joined["secret"])
        assert answer["acknowledged"] == numbers[-1]

    spend(gateway.ticket(endpoint="other"))
    eventually(lambda: read_bills(gateway, "other")["app"] == served_by(engine), 30)
    # These are the 100 finished requests, and the orphans of 16 gateways.
    assert read_bills(gateway, "llm")["app"] == Bill(116, 116 * 10**8, 116 * 10**8)
    assert gateway.status()["gateway"]["store_error"] is None
    assert "panicked" not in gateway.log.read_text()
