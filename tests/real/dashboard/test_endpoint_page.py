"""The dashboard's page of one endpoint works in a real browser, on a real gateway."""

import re
import signal

import pytest
import requests
from playwright.sync_api import expect

from harness.programs import USHER
from page_parts import (
    MARKUP,
    bare_table,
    chart,
    endpoint_tabs,
    expect_only_network_errors,
    field,
    group_table,
    rows,
    section,
    wait_for_refresh,
)

ADMIN_TOKEN = "the-admin-token"


def test_an_empty_pool_says_how_to_add_a_worker_and_then_shows_it(
    testbed, gateway, page
):
    gateway.serve('[[endpoints]]\nname = "other"')
    response = page.goto(gateway.admin_url)
    assert "default-src 'none'" in response.headers["content-security-policy"]
    expect(endpoint_tabs(page)).to_have_text(
        ["llm down no workers", "other down no workers"]
    )
    endpoint_tabs(page).first.click()
    expect(
        page.get_by_text("usher worker --gateway GATEWAY_URL --endpoint llm")
    ).to_be_visible()
    expect(field(page, "role")).to_have_text("the only gateway")
    expect(page.locator("#scaling")).to_be_hidden()

    testbed.start_sidecar(gateway.url, testbed.start_engine().url)
    expect(field(rows(page), "state")).to_have_text("ready")
    expect(page.get_by_text("No workers yet")).to_be_hidden()

    endpoint_tabs(page).last.click()
    page.reload()
    expect(page.get_by_text("--endpoint other")).to_be_visible()


def test_workers_and_charts_follow_the_load(testbed, gateway, page):
    gateway.serve(bare_table("a100", testbed.start_engine().url, price=1.25))
    page.goto(gateway.admin_url)
    expect(field(rows(page), "state")).to_have_text("ready")
    flags = "--concurrency 8 --duration 60s --max-tokens 16".split()
    load = testbed.start_load(*gateway.proxy_flags(), *flags)

    above_zero = re.compile("^[1-9]")
    expect(field(rows(page), "load")).to_have_text("4 / 4")
    expect(field(rows(page), "speed")).to_have_text(above_zero)
    expect(field(rows(page), "price")).to_have_text("$1.25")
    expect(field(rows(page), "model")).to_have_text("simulated")
    expect(field(chart(page, "Spend"), "value")).to_have_text("$1.25")
    for title in "Queue", "Time to first token", "Tokens per second":
        expect(field(chart(page, title), "value")).to_have_text(above_zero)
        expect(chart(page, title).get_by_role("img")).to_have_accessible_name(
            re.compile("at most [1-9]")
        )
        expect(chart(page, title).locator('[data-part="line"]')).to_have_attribute(
            "d", re.compile(r"^M[\d., ]+h0")
        )

    page.get_by_role("button", name="1 hour").click()
    expect(field(chart(page, "Spend"), "start")).to_have_text("60 min ago")
    # The charts share a cursor. This moves it to before the gateway started.
    chart(page, "Queue").get_by_role("img").focus()
    for _ in range(10):
        page.keyboard.press("ArrowLeft")
    expect(field(chart(page, "Spend"), "end")).to_have_text(
        re.compile(r"\d\d:\d\d:\d\d")
    )
    expect(field(chart(page, "Spend"), "value")).to_have_text("–")
    load.kill()


def test_a_drain_and_its_undoing_need_confirming_and_keep_the_focus(
    gateway, page, engines
):
    gateway.serve(
        bare_table("first", f"{engines}/1") + bare_table("second", f"{engines}/2")
    )
    page.goto(gateway.admin_url)
    expect(field(rows(page), "state")).to_have_text(["ready", "ready"])
    dialog = page.get_by_role("dialog")
    button = rows(page, "second").get_by_role("button")

    button.click()
    dialog.get_by_role("button", name="Cancel").click()
    assert gateway.worker_values("state") == ["ready", "ready"]

    button.click()
    dialog.get_by_role("button", name="Drain").click()
    expect(rows(page).first).to_contain_text(re.compile("second.*draining", re.DOTALL))
    expect(button).to_be_focused()
    assert gateway.worker_values("state") == ["ready", "draining"]

    rows(page, "first").get_by_role("button").click()
    expect(dialog).to_contain_text("It is the last ready worker of llm.")
    page.keyboard.press("Escape")

    button.focus()
    for key in "Enter", "Tab", "Enter":
        page.keyboard.press(key)
    expect(field(rows(page), "state")).to_have_text(["ready", "ready"])
    assert gateway.worker_values("state") == ["ready", "ready"]


def test_a_launch_shows_before_it_joins_and_its_drain_is_called_final(gateway, page):
    # These hook commands start nothing, so their launch never joins.
    hook = f"""
        start = ["true"]
        stop = ["true"]
        list = ["echo", "[]"]
        gateway_url = "{gateway.url}"
    """
    engine = [USHER, "engine", "--listen", "{port}"]
    gateway.serve(
        group_table("local", *engine)
        + group_table("far", *engine, provider="hook")
        + hook
    )
    page.goto(gateway.admin_url)
    expect(rows(page, "group far")).to_contain_text("its sidecar has not joined yet")
    expect(rows(page, "group far").get_by_role("button")).to_have_count(0)
    expect(field(rows(page, "group local"), "state")).to_have_text("ready")
    expect(field(page, "wanted")).to_have_text("2")
    expect(page.get_by_role("group", name="Decisions")).to_contain_text("local")

    rows(page, "group local").get_by_role("button").click()
    expect(page.get_by_role("dialog")).to_contain_text("stops it for good")


def test_a_launched_worker_is_shown_and_drained_by_its_short_name(gateway, page):
    group = group_table("local", USHER, "engine", "--listen", "{port}")
    gateway.serve(f'{group}\n[[endpoints]]\nname = "other"\n{group}')
    gateway.wait_for_workers(2)
    first, second = gateway.workers()
    assert re.fullmatch("local-[0-9a-f]{6}", first["name"])
    page.goto(f"{gateway.admin_url}/#/llm")
    expect(field(rows(page), "name")).to_have_text(first["name"])
    expect(field(rows(page), "id")).to_have_text(first["id"])
    assert f" {first['name']} " in gateway.admin_command("status")

    said = gateway.admin_command("drain", first["name"])
    assert said.startswith(f"{first['id']} gets no new requests")
    reply = requests.put(f"{gateway.admin_url}/api/workers/{second['name']}/drain")
    assert (reply.json()["id"], reply.json()["state"]) == (second["id"], "draining")


def test_a_thousand_workers_are_paged_filtered_and_sorted_with_the_troubled_first(
    gateway, page, engines
):
    workers = [
        bare_table(f"w{number}", f"{engines}/{number}", price=number / 100)
        for number in range(1, 1000)
    ]
    # The gateway identifies an engine of this backend in one call, which is quick.
    gateway.serve(
        'backend = "ooba"\nprobe_interval = "1m"\n'
        + "".join(workers)
        + bare_table("zombie", f"{engines}/sick")
    )
    page.goto(gateway.admin_url)
    names = field(rows(page), "id")
    expect(endpoint_tabs(page)).to_have_text("llm 999 of 1,000 ready")
    expect(names).to_have_text(["zombie", *(f"w{number}" for number in range(1, 25))])

    page.get_by_role("button", name="Next").click()
    expect(field(section(page, "Workers"), "range")).to_have_text("26–50 of 1,000")
    names.last.select_text()
    rows(page).last.get_by_role("button").focus()
    scrolled = page.evaluate("scrollY")
    wait_for_refresh(page)
    assert page.evaluate("String(getSelection())") == "w49"
    assert page.evaluate("document.activeElement.ariaLabel") == "Drain w49"
    assert page.evaluate("scrollY") == pytest.approx(scrolled, abs=2)
    assert scrolled > 500

    page.get_by_role("button", name="Price/h").click()
    expect(names.first).to_have_text("w999")
    page.get_by_role("searchbox").fill("W77 ooba")
    expect(names).to_have_text([*(f"w77{digit}" for digit in range(9, -1, -1)), "w77"])
    page.get_by_role("searchbox").fill("no such worker")
    expect(page.get_by_text("No worker matches.")).to_be_visible()
    page.get_by_role("searchbox").clear()
    page.get_by_role("button", name="ready 999").click()
    expect(field(section(page, "Workers"), "range")).to_have_text("1–25 of 999")


def test_markup_from_engines_stays_text_and_fits_a_phone(gateway, page, engines):
    # This group's engine prints the markup and exits.
    crash = group_table("crash", "sh", "-c", 'echo "$0"; exit 1', MARKUP, "{port}")
    gateway.serve(
        bare_table("odd", f"{engines}/odd")
        + bare_table("sick", f"{engines}/sick")
        + crash
    )
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(gateway.admin_url)
    expect(field(rows(page, "/odd"), "model")).to_have_text(MARKUP)
    expect(field(rows(page, "/sick"), "reason")).to_contain_text(MARKUP)
    expect(field(page, "output")).to_contain_text(MARKUP)
    expect(page.locator("#notices")).to_contain_text("Group crash of llm is failing:")
    expect(page.locator("body :is(img, script)")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_it_tells_of_a_halted_rollout(gateway, page):
    engine = (str(USHER), "engine", "--listen", "{port}")
    gateway.serve(group_table("local", *engine))
    page.goto(gateway.admin_url)
    expect(field(rows(page), "state")).to_have_text("ready")

    # With room for a second worker, the first need not make way for its successor.
    broken = group_table("local", *engine, "--no-such-flag")
    gateway.configure(broken.replace("max_workers = 1", "max_workers = 2"))
    gateway.process.send_signal(signal.SIGHUP)
    notices = page.locator("#notices")
    expect(notices).to_contain_text("The rollout of group local of llm is halted.")
    expect(notices).to_contain_text("usher rollout retry local")
    expect(field(page, "rolloutProblem")).to_contain_text("has exited")
    expect(field(page, "output")).to_contain_text("--no-such-flag")
    expect(field(rows(page), "state")).to_have_text("ready")


def test_it_tells_of_a_refused_reload_and_a_gateway_that_is_gone_and_recovers(
    gateway, page, engines, errors
):
    gateway.serve(bare_table("old", f"{engines}/1"))
    page.goto(gateway.admin_url)
    notices = page.locator("#notices")
    expect(field(rows(page), "state")).to_have_text("ready")

    # The misspelt key makes the gateway refuse the reload.
    gateway.configure("polcy = 1")
    gateway.process.send_signal(signal.SIGHUP)
    expect(notices).to_contain_text(re.compile("new one was refused.*polcy", re.DOTALL))

    gateway.stop()
    expect(notices).to_contain_text("The gateway does not answer.")
    rows(page).get_by_role("button").click()
    page.get_by_role("dialog").get_by_role("button", name="Drain").click()
    expect(page.get_by_role("dialog")).to_contain_text(
        "That failed. The gateway does not answer."
    )

    gateway.serve(bare_table("new", f"{engines}/2"))
    expect(field(rows(page), "id")).to_have_text(["new"])
    expect(notices).to_be_empty()
    page.get_by_role("dialog").get_by_role("button", name="Drain").click()
    expect(page.get_by_role("dialog")).to_contain_text("there is no worker")
    expect_only_network_errors(errors)


def test_the_admin_token_signs_in_as_a_password(gateway, page, engines):
    gateway.serve(
        bare_table("only", f"{engines}/1"), top=f'admin_token = "{ADMIN_TOKEN}"'
    )
    refusal = requests.get(gateway.admin_url, auth=("admin", "wrong"))
    assert refusal.status_code == 401
    assert "Basic" in refusal.headers["WWW-Authenticate"]

    page.goto(gateway.admin_url.replace("//", f"//admin:{ADMIN_TOKEN}@"))
    rows(page).get_by_role("button").click()
    page.get_by_role("dialog").get_by_role("button", name="Drain").click()
    expect(field(rows(page), "state")).to_have_text("draining")


def test_it_is_light_or_dark_as_the_system_is(gateway, page):
    gateway.serve()
    page.goto(gateway.admin_url)

    def is_light(colour):
        channels = re.findall(
            r"\d+", page.evaluate(f"getComputedStyle(document.body).{colour}")
        )
        return min(map(int, channels)) > 200

    for scheme in "light", "dark":
        page.emulate_media(color_scheme=scheme)
        assert is_light("backgroundColor") == (scheme == "light")
        assert is_light("color") == (scheme == "dark")
