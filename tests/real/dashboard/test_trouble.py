"""Failures show in the dashboard and in `usher status`, with where and why."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
from playwright.sync_api import expect

from harness import client
from harness.gateway import API_KEY
from page_parts import (
    MARKUP,
    bare_table,
    chart,
    endpoint_tabs,
    expect_only_network_errors,
    field,
    open_page,
    rows,
    section,
    wait_for_refresh,
)

ABOVE_ZERO = re.compile("[1-9]")
# Without retries and ejection, every failure of an engine reaches a client.
NO_RECOVERY = "retries = 0\neject = false\n"
# This would clear a terminal, set its title and forge a line.
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b1m\r\nllm is ok"

# This returns the text of each element in which anything has the colour of success.
GREEN_ELEMENTS = """() => {
    const probe = document.body.appendChild(document.createElement("i"));
    probe.style.color = "var(--good)";
    const green = getComputedStyle(probe).color;
    probe.remove();
    const isGreen = (one) => [null, "::before"]
        .map((part) => getComputedStyle(one, part))
        .some((style) => [style.color, style.backgroundColor].includes(green));
    return [...document.querySelectorAll("body *")]
        .filter(isGreen)
        .map((one) => one.textContent);
}"""


class HostileEngine(BaseHTTPRequestHandler):
    """Passes its probes, and fails every request with markup and terminal escapes."""

    def do_GET(self):
        if self.path == "/v1/models":
            model = {"id": MARKUP + ESCAPES, "owned_by": "vllm"}
            self.answer(200, {"data": [model]})
        else:
            self.answer(200 if self.path == "/health" else 404, {})

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.answer(500, {"error": {"message": MARKUP + ESCAPES + "x" * 300}})

    def answer(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hostile_engine():
    with ThreadingHTTPServer(("127.0.0.1", 0), HostileEngine) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def complete(gateway, request_id, key=API_KEY, **fields):
    """Sends a completion request through the proxy, and returns the reply's status."""
    return requests.post(
        f"{gateway.url}/v1/completions",
        json={"model": "llm", "prompt": "Hi", "max_tokens": 4, **fields},
        headers={"authorization": f"Bearer {key}", "x-request-id": request_id},
    ).status_code


def test_a_third_of_requests_failing_shows_where_and_why(testbed, gateway, page):
    engine = testbed.start_engine()
    gateway.serve(NO_RECOVERY + bare_table("a100", engine.url))
    gateway.wait_for_workers(1)
    load = testbed.start_load(
        *gateway.proxy_flags(), *"--concurrency 2 --duration 2m --max-tokens 8".split()
    )
    page.goto(gateway.admin_url)
    health = page.locator("#health")
    expect(field(health, "requests")).to_have_text(ABOVE_ZERO)
    expect(field(health, "health")).to_have_text("ok")
    assert "live" in page.evaluate(GREEN_ELEMENTS)
    assert "error" not in gateway.admin_command("status").lower()

    client.call_text(f"{engine.url}/sim/faults", {"fail_every": 3})
    expect(field(health, "health")).to_have_text("failing")
    why = "the engine answered 500 Internal Server Error: a simulated failure"
    worker = rows(section(page, "Workers"), "a100")
    for place in health, worker, rows(section(page, "Errors by key"), "app"):
        expect(field(place, "failed")).to_have_text(ABOVE_ZERO)
        expect(field(place, "message")).to_contain_text(why)
    expect(field(chart(page, "Errors"), "value")).to_have_text(ABOVE_ZERO)
    expect(endpoint_tabs(page)).to_have_text("llm failing 1 of 1 ready")
    expect(page).to_have_title("⚠ llm failing · llm · usher")
    assert page.evaluate(GREEN_ELEMENTS) == []

    status = gateway.admin_command("status")
    assert "llm is FAILING: " in status
    for start in "Latest error", "Worker a100: ", "Key app: ":
        assert re.search(f"^{start}.*{re.escape(why)}", status, re.MULTILINE), status

    for name in "Overview", "Keys", "Requests":
        open_page(page, name)
        expect(page.get_by_role("link", name="llm is failing")).to_be_visible()
        expect(page.locator("#connection")).to_have_text("live · 1 in trouble")
    expect(rows(section(page, "Failed requests")).first).to_contain_text(why)
    load.kill()


def test_a_retried_request_opens_to_show_each_forecast_and_outcome(
    testbed, gateway, page
):
    engine = testbed.start_engine("--faults", '{"fail_every": 2}')
    spare = testbed.start_engine("--faults", '{"fail_every": 2}')
    gateway.serve(
        "eject = false\n" + bare_table("w1", engine.url) + bare_table("w2", spare.url)
    )
    gateway.wait_for_workers(2)

    def retried_request():
        """Returns the id of a request that a second attempt has completed."""
        for number in range(50):
            complete(gateway, f"r{number}", stream=True)
            attempts = gateway.admin(f"/api/requests/r{number}")
            if len(attempts) == 2 and attempts[1]["failure"] is None:
                return f"r{number}"
        pytest.fail("no request was retried")

    request_id = retried_request()
    page.goto(f"{gateway.admin_url}/#requests")
    failed = section(page, "Failed requests")
    failed.get_by_role("link", name=request_id, exact=True).press("Enter")
    expect(page.locator("#request")).to_be_focused()
    attempts = page.get_by_role("article")
    expect(field(attempts, "outcome")).to_have_text(["failed", "completed"])
    expect(field(attempts.first, "failure")).to_contain_text("500")
    output = rows(attempts.last, "Output tokens")
    expect(output.get_by_role("cell")).to_have_text(["4", "4"])
    for measure in "First token", "Duration":
        expect(field(rows(attempts.last, measure), "actual")).to_have_text(ABOVE_ZERO)
    expect(rows(section(page, "Slowest requests")).first).to_contain_text("completed")

    text = gateway.admin_command("status", "--request", request_id)
    assert re.findall(r"Outcome: (\w+)", text) == ["failed", "completed"]
    assert re.search(r"│ outcome +\d+ ms +[\d.]+ m?s +[\d.]+ m?s .* 4 │", text), text


def test_plain_requests_have_a_latency_and_refused_ones_can_be_looked_up(
    testbed, gateway, page, errors
):
    gateway.serve(bare_table("a100", testbed.start_engine().url))
    gateway.wait_for_workers(1)
    assert complete(gateway, "plain") == 200
    assert complete(gateway, "no-key", key="wrong") == 401
    page.goto(gateway.admin_url)
    expect(field(page, "duration")).to_have_text(ABOVE_ZERO)
    expect(field(page, "firstToken")).to_have_text("–")
    expect(chart(page, "Request duration").get_by_role("img")).to_have_accessible_name(
        re.compile("at most [1-9]")
    )
    assert "Last minute: 1 request; duration p50" in gateway.admin_command("status")

    open_page(page, "Requests")
    box = page.get_by_role("textbox", name="Request id")
    box.fill(" no-key ")
    box.press("Enter")
    expect(field(page.get_by_role("article"), "outcome")).to_have_text("invalid")
    expect(page.get_by_role("article")).to_contain_text("no valid key")
    text = gateway.admin_command("status", "--request", "no-key")
    assert "a client with no valid key made a request" in text

    box.fill(MARKUP)
    box.press("Enter")
    expect(field(page, "requestId")).to_have_text(MARKUP)
    expect(field(page, "lookupError")).to_contain_text("no recent request")
    expect(page.get_by_role("article")).to_have_count(0)
    expect_only_network_errors(errors)


def test_paused_lists_stand_still(gateway, page):
    gateway.serve()
    complete(gateway, "before", key="wrong")
    page.goto(f"{gateway.admin_url}/#requests")
    links = rows(section(page, "Failed requests")).get_by_role("rowheader")
    expect(links).to_contain_text(["before"])
    page.get_by_role("button", name="Pause").click()
    wait_for_refresh(page)
    complete(gateway, "after", key="wrong")
    wait_for_refresh(page)
    expect(links).to_have_count(1)
    page.get_by_role("button", name="Pause").click()
    expect(links).to_contain_text(["after", "before"])


def test_hostile_errors_stay_text_on_every_page_and_in_the_terminal(
    gateway, page, hostile_engine
):
    # A name cannot hold markup, but this one could be taken for a link to another page.
    odd_name = "requests/keys:@+"
    gateway.serve(
        NO_RECOVERY
        + bare_table("odd", hostile_engine)
        + f'[[endpoints]]\nname = "{odd_name}"'
    )
    gateway.wait_for_workers(1)
    assert complete(gateway, "unknown", model=MARKUP + ESCAPES) == 404
    for number in range(10):
        assert complete(gateway, f"r{number}") >= 500

    page.set_viewport_size({"width": 390, "height": 800})
    for fragment in "/llm", "overview", "requests/r9", "requests/unknown":
        page.goto(f"{gateway.admin_url}/#{fragment}")
        wait_for_refresh(page)
        place = "#request" if fragment.startswith("requests") else "#page"
        expect(page.locator(place)).to_contain_text(MARKUP)
        expect(page.locator("body :is(img, script)")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("link", name=f"{odd_name} is down").click()
    expect(field(page, "endpointName")).to_have_text(odd_name)

    for flags in [], ["--json"], ["--request", "r9"], ["--request", "unknown"]:
        text = gateway.admin_command("status", *flags)
        assert MARKUP in text
        assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]|\nllm is ok", text)


def test_two_hundred_endpoints_are_listed_with_the_worst_first(gateway, page, engines):
    def endpoint(number):
        worker = bare_table(f"w{number}", f"{engines}/{number}")
        return f"""
            [[endpoints]]
            name = "e{number}"
            backend = "ooba"
            probe_interval = "1m"
            {"" if number == 150 else worker}
        """

    first = "split = { e1 = 10 }\n" + bare_table("w0", f"{engines}/0")
    gateway.serve(first + "".join(map(endpoint, range(1, 200))))
    gateway.wait_for_workers(199)
    page.goto(gateway.admin_url)
    names = rows(page).get_by_role("rowheader").get_by_role("link")
    expect(names).to_have_text(["e150", *(f"e{number}" for number in range(1, 25))])
    expect(field(rows(page).first, "health")).to_have_text("down")
    expect(field(rows(page).first, "reason")).to_have_text("it has no workers")
    expect(field(page, "totalWorkers")).to_have_text("199 of 199")
    expect(endpoint_tabs(page)).to_have_count(0)
    assert "In trouble: e150 is DOWN\n" in gateway.admin_command("status")

    page.get_by_role("searchbox").fill("llm")
    expect(field(rows(page), "split")).to_have_text("sends 10% to e1")
    with page.expect_response(re.compile("/api/history")) as history:
        names.click()
    assert [one["name"] for one in history.value.json()["endpoints"]] == ["llm"]
    expect(endpoint_tabs(page)).to_have_text("llm 1 of 1 ready")
    expect(page.get_by_role("link", name="e150 is down")).to_be_visible()


def test_refusals_before_an_endpoint_show_on_the_overview(testbed, gateway, page):
    gateway.serve(bare_table("a100", testbed.start_engine().url))
    page.goto(f"{gateway.admin_url}/#overview")
    refusals = section(page, "Refused before reaching an endpoint")
    expect(field(page, "totalWorkers")).to_have_text("1 of 1")
    expect(refusals).to_be_hidden()

    assert complete(gateway, "stranger", key="wrong") == 401
    assert complete(gateway, "mistyped", model=MARKUP) == 404
    expect(field(rows(refusals, "no valid key"), "invalid")).to_have_text("1")
    expect(rows(refusals, "no endpoint")).to_contain_text("<img src=x")
