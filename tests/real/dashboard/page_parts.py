"""What the dashboard's tests share: locators, waits and pieces of config."""

import json

from harness.testbed import bare_engine_table

# Text that would run a script or load an image if the page did not escape it.
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def bare_table(name, url, price=0.5):
    """Returns the config of a bare engine (one with no sidecar) with four slots."""
    return bare_engine_table(url, f'name = "{name}"\nprice = {price}\nslots = 4')


def group_table(name, *command, provider="process"):
    """Returns the config of a group that keeps exactly one worker."""
    return f"""
        [[endpoints.groups]]
        name = "{name}"
        provider = "{provider}"
        command = {json.dumps(command)}
        price = 0.8
        min_workers = 1
        max_workers = 1
    """


def field(root, name):
    """Locates the element in which the page shows the value called `name`."""
    return root.locator(f'[data-text="{name}"]')


def rows(root, having=None):
    return root.locator("tbody tr", has_text=having)


def section(page, title):
    return page.get_by_role("region", name=title, exact=True)


def endpoint_tabs(page):
    return page.get_by_role("navigation", name="Endpoints").get_by_role("link")


def open_page(page, name):
    page.get_by_role("navigation", name="Pages").get_by_role("link", name=name).click()


def chart(page, title):
    return page.locator("figure", has_text=title)


def wait_for_refresh(page):
    """Waits for a redraw. The page draws each status before it asks for the next."""
    for _ in range(2):
        page.wait_for_event(
            "request", lambda request: request.url.endswith("/api/status")
        )


def expect_only_network_errors(errors):
    assert errors
    assert all(error.startswith("Failed to load resource") for error in errors)
    errors.clear()
