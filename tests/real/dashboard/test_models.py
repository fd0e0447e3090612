"""An endpoint's page shows its models, its fallbacks, and speeds in units."""

import re

import requests
from playwright.sync_api import expect

from harness.gateway import API_KEY
from harness.wait import eventually
from page_parts import MARKUP, bare_table, field, rows, section

HEADERS = {"Authorization": f"Bearer {API_KEY}"}


def test_models_are_listed_once_a_worker_has_several(gateway, page, engines):
    gateway.serve(bare_table("plain", f"{engines}/1"))
    page.goto(gateway.admin_url)
    expect(field(rows(page), "state")).to_have_text("ready")
    expect(page.locator("#models")).to_be_hidden()
    expect(page.locator("#fallbacks")).to_be_hidden()

    gateway.serve(
        bare_table("plain", f"{engines}/1") + bare_table("tuned", f"{engines}/adapted")
    )
    models = rows(section(page, "Models"))
    expect(field(models, "name")).to_have_text(["small", MARKUP])
    expect(field(models, "workers")).to_have_text(["2", "1"])
    expect(field(models, "base")).to_have_text(["", "small"])
    # The search of the workers finds those that have a model.
    page.get_by_label("Filter workers").fill("onerror")
    expect(field(rows(section(page, "Workers")), "id")).to_have_text(["tuned"])


def test_a_fallback_shows_its_requests_its_cap_and_its_problem(gateway, page, engines):
    gateway.serve(f"""
        [[endpoints.fallbacks]]
        url = "{engines}/sick/v1"
        model = "big"
        after = "0s"
        input_price = 1
        output_price = 2
        dollars_per_day = 50
    """)
    page.goto(gateway.admin_url)
    row = rows(section(page, "Fallbacks"))
    expect(field(row, "spend")).to_have_text("$0.00 of $50.00")

    body = {"model": "llm", "prompt": "Hi", "max_tokens": 4}
    requests.post(f"{gateway.url}/v1/completions", json=body, headers=HEADERS)
    expect(field(row, "requests")).to_have_text(re.compile("^[1-9]"))
    expect(field(row, "problem")).to_contain_text("the API answered 500")
    assert gateway.metrics()['usher_fallback_up{endpoint="llm",fallback="big"}'] == 0


def test_a_service_shows_its_time_for_each_unit(gateway, page, engines):
    gateway.serve(f"""
        [[endpoints]]
        name = "image"
        backend = "http"
        routes = ["GET /health"]
        {bare_table("painter", f"{engines}/1")}
    """)
    page.goto(gateway.admin_url)
    page.get_by_role("navigation", name="Endpoints").get_by_text("image").click()

    def is_measured():
        requests.get(f"{gateway.url}/models/image/health", headers=HEADERS)
        return "usher_worker_seconds_per_unit" in " ".join(gateway.metrics())

    eventually(is_measured)
    expect(field(rows(section(page, "Workers")), "speed")).to_contain_text("s/unit")
    expect(field(page, "speedHeading")).to_have_text("Speed")
    expect(field(section(page, "image"), "duration")).to_contain_text("ms")
