"""The dashboard and `usher status` show the spend and budgets of keys and teams."""

import re

from playwright.sync_api import expect

from harness import client
from page_parts import bare_table, field, open_page, rows, section


def test_budgets_warn_and_are_used_up_among_thousands_of_keys(testbed, gateway, page):
    idle_keys = "".join(
        f'[[keys]]\nname = "k{number}"\nsecret = "the-secret-{number}"\n'
        "dollars_per_day = 5\n"
        for number in range(1, 3000)
    )
    (testbed.folder / "usher.toml").write_text(f"""
        [[teams]]
        name = "search"
        tokens_per_month = 1000

        [[keys]]
        name = "web"
        secret = "the-secret-of-web"
        team = "search"
        tokens_per_day = 850

        {idle_keys}

        [[endpoints]]
        name = "llm"
        input_price = 1000
        output_price = 1000
        {bare_table("a100", testbed.start_engine("--speed", "20").url)}
    """)
    gateway.start()
    gateway.wait_until_up()
    gateway.wait_for_workers(1)

    def spend(output_tokens):
        """Makes a request with the key `web`, and returns the tokens that it used."""
        body = {"model": "llm", "prompt": "Hi", "max_tokens": output_tokens}
        url = f"{gateway.url}/v1/completions"
        return client.call(url, body, "the-secret-of-web")["usage"]["total_tokens"]

    page.goto(gateway.admin_url)
    open_page(page, "Keys")
    team = rows(section(page, "Teams"))
    keys = section(page, "Keys")
    first_key = rows(keys).first
    used = spend(500)
    expect(field(team, "use")).to_have_text("50% of 1K tokens a month")
    expect(field(first_key, "name")).to_have_text("web")
    expect(field(first_key, "today")).to_have_text("$0.50")
    expect(field(first_key, "level")).to_be_empty()
    expect(field(keys, "range")).to_have_text("1–25 of 3,000")
    assert "Budgets" not in gateway.admin_command("status")

    prompt_tokens = used - 500
    assert used + spend(850 - used - prompt_tokens) == 850
    expect(field(first_key, "level")).to_have_text("used up")
    expect(field(first_key, "resets")).to_have_text(re.compile(r"resets in \d+"))
    expect(field(team, "level")).to_have_text("nearly used")
    expect(page.get_by_role("link", name="Keys")).to_contain_text("1 used up")
    status = gateway.admin_command("status")
    assert re.search("team search +tokens_per_month +850 +1000 +85% +nearly", status)
    assert re.search("key web +tokens_per_day +850 +850 +100% +USED UP", status)

    keys.get_by_role("searchbox").fill("k2999")
    expect(field(rows(keys), "use")).to_have_text("0% of $5.00 a day")
