"""The dashboard of a real gateway, in a real browser."""

import asyncio
import json
import re
import resource
import signal
import socket
import threading

import pytest
import requests
from conftest import JOIN_TOKEN, JOINABLE, KEY, USHER, Gateway, needed_program
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=//127.0.0.1:9/x onerror=alert(1)><script>alert(2)</script>"
TOKEN = "the-admin-token"

expect.set_options(timeout=30_000)


class Engines(asyncio.Protocol):
    """Any number of idle engines, one under each path. The one under /sick fails, and /odd has an odd model."""

    def connection_made(self, transport):
        self.transport, self.head = transport, b""

    def data_received(self, data):
        self.head += data
        if self.head.endswith(b"\r\n\r\n"):
            _, name, route = self.head.split()[1].decode().split("/", 2)
            status, body = self.answer(name, route)
            self.head, content = b"", json.dumps(body)
            self.transport.write(f"HTTP/1.1 {status} -\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())

    def answer(self, name, route):
        if name == "sick":
            return 500, {"error": {"message": f"no such device: {MARKUP}"}}
        if route == "v1/models":
            return 200, {"data": [{"id": MARKUP if name == "odd" else "small", "owned_by": "vllm"}]}
        return 200 if route in ("health", "api/v1/model") else 404, {}


@pytest.fixture(scope="module")
def engines():
    # A thousand workers hold more connections than the usual soft limit allows.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    loop, listener = asyncio.new_event_loop(), socket.create_server(("127.0.0.1", 0))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    server = asyncio.run_coroutine_threadsafe(loop.create_server(Engines, sock=listener, backlog=2048), loop).result()
    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    server.close()
    loop.close()


@pytest.fixture
def gateway(tmp_path):
    with Gateway(tmp_path, JOINABLE) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def browser():
    chromium = needed_program("chromium")
    with sync_playwright() as playwright:
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=chromium, args=offline)


@pytest.fixture
def errors():
    """What the browser has complained of, refusals by the Content-Security-Policy included."""
    return []


@pytest.fixture
def page(browser, gateway, errors):
    """A tab that may ask only the admin address, and may leave no error that the test has not taken."""
    page, urls = browser.new_page(), []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: errors.append(f"a script ran: {dialog.message}"))
    yield page
    page.close()
    assert errors == []
    assert {re.sub(r"//[^/]*@", "//", url).startswith(f"{gateway.admin}/") for url in urls} == {True}


def bare(name, url, price=0.5):
    return f'[[endpoints.workers]]\nname = "{name}"\nurl = "{url}"\nprice = {price}\nslots = 4\n'


def group(name, *command, provider="process"):
    return f"""
        [[endpoints.groups]]
        name = "{name}"
        provider = "{provider}"
        command = {json.dumps(command)}
        price = 0.8
        min_workers = 1
        max_workers = 1
    """


def text(root, name):
    return root.locator(f'[data-text="{name}"]')


def rows(page, having=None):
    return page.locator("tbody tr", has_text=having)


def chart(page, title):
    return page.locator("figure", has_text=title)


def await_refresh(page):
    """The page asks for its next status only once it has drawn the last."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: request.url.endswith("/api/status"))


def take_network_errors(errors):
    assert errors and all(error.startswith("Failed to load resource") for error in errors)
    errors.clear()


def test_an_empty_pool_says_how_to_add_a_worker_and_then_shows_it(gateway, page):
    gateway.serve('[[endpoints]]\nname = "other"')
    assert "default-src 'none'" in page.goto(gateway.admin).headers["content-security-policy"]
    expect(page.get_by_role("link")).to_have_text(["llm no workers", "other no workers"])
    expect(page.get_by_text("usher worker --gateway GATEWAY_URL --endpoint llm")).to_be_visible()
    expect(text(page, "role")).to_have_text("the only gateway")
    expect(page.locator("#scaling")).to_be_hidden()

    place = ["--gateway", gateway.listen, "--endpoint", "llm", "--join-token", JOIN_TOKEN, "--listen", "127.0.0.1:0"]
    gateway.start(USHER, "worker", *place, "--engine", gateway.start_engine())
    expect(text(rows(page), "state")).to_have_text("ready")
    expect(page.get_by_text("No workers yet")).to_be_hidden()

    page.get_by_role("link", name="other").click()
    page.reload()
    expect(page.get_by_text("--endpoint other")).to_be_visible()


def test_workers_and_charts_follow_the_load(gateway, page):
    gateway.serve(bare("a100", gateway.start_engine(), price=1.25))
    page.goto(gateway.admin)
    expect(text(rows(page), "state")).to_have_text("ready")
    proxy = ["--url", gateway.listen, "--backend", "openai", "--model", "llm", "--api-key", KEY]
    gateway.start(USHER, "load", *proxy, "--concurrency", "8", "--duration", "60s", "--max-tokens", "16")

    some = re.compile("^[1-9]")
    expect(text(rows(page), "load")).to_have_text("4 / 4")
    expect(text(rows(page), "speed")).to_have_text(some)
    expect(text(rows(page), "price")).to_have_text("$1.25")
    expect(text(rows(page), "model")).to_have_text("simulated")
    expect(text(chart(page, "Spend"), "value")).to_have_text("$1.25")
    for title in "Queue", "Time to first token", "Tokens per second":
        expect(text(chart(page, title), "value")).to_have_text(some)
        expect(chart(page, title).get_by_role("img")).to_have_accessible_name(re.compile("at most [1-9]"))
        expect(chart(page, title).locator('[data-part="line"]')).to_have_attribute("d", re.compile(r"^M[\d., ]+h0"))

    page.get_by_role("button", name="1 hour").click()
    expect(text(chart(page, "Spend"), "start")).to_have_text("60 min ago")
    chart(page, "Queue").get_by_role("img").focus()
    for _ in range(10):
        page.keyboard.press("ArrowLeft")
    expect(text(chart(page, "Spend"), "end")).to_have_text(re.compile(r"\d\d:\d\d:\d\d"))
    expect(text(chart(page, "Spend"), "value")).to_have_text("–")
    gateway.running[-1].kill()


def test_a_drain_and_its_undoing_need_confirming_and_keep_the_focus(gateway, page, engines):
    gateway.serve(bare("first", f"{engines}/1") + bare("second", f"{engines}/2"))
    page.goto(gateway.admin)
    expect(text(rows(page), "state")).to_have_text(["ready", "ready"])
    dialog, button = page.get_by_role("dialog"), rows(page, "second").get_by_role("button")

    button.click()
    dialog.get_by_role("button", name="Cancel").click()
    assert gateway.workers("state") == ["ready", "ready"]

    button.click()
    dialog.get_by_role("button", name="Drain").click()
    expect(rows(page).first).to_contain_text(re.compile("second.*draining", re.DOTALL))
    expect(button).to_be_focused()
    assert gateway.workers("state") == ["ready", "draining"]

    rows(page, "first").get_by_role("button").click()
    expect(dialog).to_contain_text("It is the last ready worker of llm.")
    page.keyboard.press("Escape")

    button.focus()
    for key in "Enter", "Tab", "Enter":
        page.keyboard.press(key)
    expect(text(rows(page), "state")).to_have_text(["ready", "ready"])
    assert gateway.workers("state") == ["ready", "ready"]


def test_a_launch_shows_before_it_joins_and_its_drain_is_called_final(gateway, page):
    # The hook's machine never comes up.
    hook = f"""
        start = ["true"]
        stop = ["true"]
        list = ["echo", "[]"]
        gateway_url = "http://{gateway.listen}"
    """
    engine = USHER, "engine", "--listen", "{port}"
    gateway.serve(group("local", *engine) + group("far", *engine, provider="hook") + hook)
    page.goto(gateway.admin)
    expect(rows(page, "group far")).to_contain_text("its sidecar has not joined yet")
    expect(rows(page, "group far").get_by_role("button")).to_have_count(0)
    expect(text(rows(page, "group local"), "state")).to_have_text("ready")
    expect(text(page, "wanted")).to_have_text("2")
    expect(page.get_by_role("group", name="Decisions")).to_contain_text("local")

    rows(page, "group local").get_by_role("button").click()
    expect(page.get_by_role("dialog")).to_contain_text("stops it for good")


def test_a_thousand_workers_are_paged_filtered_and_sorted_with_the_troubled_first(gateway, page, engines):
    workers = [bare(f"w{number}", f"{engines}/{number}", price=number / 100) for number in range(1, 1000)]
    # This backend is identified by a single call.
    gateway.serve('backend = "ooba"\nprobe_interval = "1m"\n' + "".join(workers) + bare("zombie", f"{engines}/sick"))
    page.goto(gateway.admin)
    names = text(rows(page), "id")
    expect(page.get_by_role("link")).to_have_text("llm 999 of 1,000 ready")
    expect(names).to_have_text(["zombie", *(f"w{number}" for number in range(1, 25))])

    page.get_by_role("button", name="Next").click()
    expect(text(page, "range")).to_have_text("26–50 of 1,000")
    names.last.select_text()
    rows(page).last.get_by_role("button").focus()
    scrolled = page.evaluate("scrollY")
    await_refresh(page)
    assert page.evaluate("[String(getSelection()), document.activeElement.ariaLabel]") == ["w49", "Drain w49"]
    assert page.evaluate("scrollY") == pytest.approx(scrolled, abs=2) and scrolled > 500

    page.get_by_role("button", name="Price/h").click()
    expect(names.first).to_have_text("w999")
    page.get_by_role("searchbox").fill("W77 ooba")
    expect(names).to_have_text([*(f"w77{digit}" for digit in range(9, -1, -1)), "w77"])
    page.get_by_role("searchbox").fill("no such worker")
    expect(page.get_by_text("No worker matches.")).to_be_visible()
    page.get_by_role("searchbox").clear()
    page.get_by_role("button", name="ready 999").click()
    expect(text(page, "range")).to_have_text("1–25 of 999")


def test_markup_from_engines_stays_text_and_fits_a_phone(gateway, page, engines):
    crash = group("crash", "sh", "-c", 'echo "$0"; exit 1', MARKUP, "{port}")
    gateway.serve(bare("odd", f"{engines}/odd") + bare("sick", f"{engines}/sick") + crash)
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(gateway.admin)
    expect(text(rows(page, "/odd"), "model")).to_have_text(MARKUP)
    expect(text(rows(page, "/sick"), "reason")).to_contain_text(MARKUP)
    expect(text(page, "output")).to_contain_text(MARKUP)
    expect(page.locator("#notices")).to_contain_text("Group crash of llm is failing:")
    expect(page.locator("body :is(img, script)")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_it_tells_of_a_refused_reload_and_a_gateway_that_is_gone_and_recovers(gateway, page, engines, errors):
    gateway.serve(bare("old", f"{engines}/1"))
    page.goto(gateway.admin)
    notices = page.locator("#notices")
    expect(text(rows(page), "state")).to_have_text("ready")

    gateway.configure("polcy = 1")
    gateway.process.send_signal(signal.SIGHUP)
    expect(notices).to_contain_text(re.compile("new one was refused.*polcy", re.DOTALL))

    gateway.stop()
    expect(notices).to_contain_text("The gateway does not answer.")
    rows(page).get_by_role("button").click()
    page.get_by_role("dialog").get_by_role("button", name="Drain").click()
    expect(page.get_by_role("dialog")).to_contain_text("That failed. The gateway does not answer.")

    gateway.serve(bare("new", f"{engines}/2"))
    expect(text(rows(page), "id")).to_have_text(["new"])
    expect(notices).to_be_empty()
    page.get_by_role("dialog").get_by_role("button", name="Drain").click()
    expect(page.get_by_role("dialog")).to_contain_text("there is no worker")
    take_network_errors(errors)


def test_the_admin_token_signs_in_as_a_password(gateway, page, engines):
    gateway.serve(bare("only", f"{engines}/1"), top=f'admin_token = "{TOKEN}"')
    refusal = requests.get(gateway.admin, auth=("admin", "wrong"))
    assert refusal.status_code == 401 and "Basic" in refusal.headers["WWW-Authenticate"]

    page.goto(gateway.admin.replace("//", f"//admin:{TOKEN}@"))
    rows(page).get_by_role("button").click()
    page.get_by_role("dialog").get_by_role("button", name="Drain").click()
    expect(text(rows(page), "state")).to_have_text("draining")


def test_it_is_light_or_dark_as_the_system_is(gateway, page):
    gateway.serve()
    page.goto(gateway.admin)

    def is_light(colour):
        channels = re.findall(r"\d+", page.evaluate(f"getComputedStyle(document.body).{colour}"))
        return min(map(int, channels)) > 200

    for scheme in "light", "dark":
        page.emulate_media(color_scheme=scheme)
        assert (is_light("backgroundColor"), is_light("color")) == (scheme == "light", scheme == "dark")
