"""The HTML report in a real browser."""

import re
import subprocess

import requests
from common import free_address
from conftest import USHER, eventually, needed_program

HOSTILE = "</script></dd><script>document.title='broken'</script><img src=//127.0.0.1:9/x>"


def test_the_page_has_its_charts_loads_nothing_and_keeps_text_as_text(pool, load):
    chromium, address, page = needed_program("chromium"), free_address(), pool.folder / "report.html"
    pool.start(USHER, "engine", "--listen", address, "--faults", '{"fail_every": 5}')
    eventually(lambda: requests.get(f"http://{address}/health").ok)
    load(
        "--url",
        address,
        "--concurrency",
        "1,4",
        "--requests",
        8,
        "--max-tokens",
        8,
        "--prompt",
        HOSTILE,
        "--html",
        page,
    )

    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
    command = [chromium, "--headless", "--no-sandbox", f"--user-data-dir={pool.folder}/profile", *offline, "--dump-dom"]
    dom = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, check=True, timeout=120).stdout
    tags = set(re.findall(r"<(\w+)", dom))
    assert dom.count("<svg") == 10 and not tags & {"script", "img", "link", "iframe"}
    assert "<title>usher load: simulated</title>" in dom and HOSTILE.replace("<", "&lt;").replace(">", "&gt;") in dom
