"""The HTML report of `usher load` renders safely in a real browser."""

import re
import subprocess

from installed import needed_program

# A prompt that would run a script or load an image if the report did not escape it.
MARKUP = (
    "</script></dd><script>document.title='broken'</script><img src=//127.0.0.1:9/x>"
)


def test_the_page_has_its_charts_loads_nothing_and_keeps_text_as_text(testbed):
    chromium = needed_program("chromium")
    page = testbed.folder / "report.html"
    engine = testbed.start_engine("--faults", '{"fail_every": 5}')
    flags = "--concurrency 1,4 --requests 8 --max-tokens 8".split()
    testbed.run_load("--url", engine.url, *flags, "--prompt", MARKUP, "--html", page)

    command = [
        chromium,
        "--headless",
        "--no-sandbox",
        f"--user-data-dir={testbed.folder}/profile",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--disable-background-networking",
        "--dump-dom",
        page.as_uri(),
    ]
    run = subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=120
    )
    dom = run.stdout
    tags = set(re.findall(r"<(\w+)", dom))
    assert dom.count("<svg") == 10
    assert not tags & {"script", "img", "link", "iframe"}
    assert "<title>usher load: simulated</title>" in dom
    assert MARKUP.replace("<", "&lt;").replace(">", "&gt;") in dom
