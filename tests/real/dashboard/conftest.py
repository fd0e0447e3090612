"""The dashboard tests' fixtures: a browser, and engines that only answer probes."""

import asyncio
import json
import re
import socket
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from installed import needed_program
from page_parts import MARKUP

expect.set_options(timeout=30_000)


class IdleEngines(asyncio.Protocol):
    """Answers probes for any number of idle engines, each under a path of its own.

    The engine under /sick fails every probe. The one under /odd has markup in the name
    of its model, and the one under /adapted in the name of an adapter.
    """

    def connection_made(self, transport):
        self.transport = transport
        self.head = b""

    def data_received(self, data):
        self.head += data
        head, is_whole, body = self.head.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
        if not is_whole or (length and len(body) < int(length[1])):
            return
        path = head.split()[1].decode()
        self.head = b""
        _, engine, route = path.split("/", 2)
        status, document = self.answer(engine, route)
        body = json.dumps(document)
        head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n\r\n"
        self.transport.write((head + body).encode())

    def answer(self, engine, route):
        if engine == "sick":
            return 500, {"error": {"message": f"no such device: {MARKUP}"}}
        if route == "v1/models":
            model = MARKUP if engine == "odd" else "small"
            models = [{"id": model, "owned_by": "vllm"}]
            if engine == "adapted":
                models.append({"id": MARKUP, "owned_by": "vllm", "parent": model})
            return 200, {"data": models}
        # The gateway probes an engine of the backend `ooba` at api/v1/model.
        if route in ("health", "api/v1/model"):
            return 200, {}
        return 404, {}


@pytest.fixture(scope="module")
def engines():
    """The base URL of the `IdleEngines`."""
    listener = socket.create_server(("127.0.0.1", 0))
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    starting = loop.create_server(IdleEngines, sock=listener, backlog=2048)
    server = asyncio.run_coroutine_threadsafe(starting, loop).result()
    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    server.close()
    loop.close()


@pytest.fixture(scope="module")
def browser():
    chromium = needed_program("chromium")
    with sync_playwright() as playwright:
        offline = [
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        yield playwright.chromium.launch(executable_path=chromium, args=offline)


@pytest.fixture
def errors():
    """The browser's complaints, including refusals by the Content-Security-Policy."""
    return []


@pytest.fixture
def page(browser, gateway, errors):
    """A tab. It may call only the admin address, and has to leave `errors` empty."""

    def on_console(message):
        if message.type in ("error", "warning"):
            errors.append(message.text)

    urls = []
    page = browser.new_page()
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", on_console)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("dialog", lambda dialog: errors.append(f"a script ran: {dialog.message}"))
    yield page
    page.close()
    assert errors == []
    assert urls
    for url in urls:
        without_password = re.sub(r"//[^/]*@", "//", url)
        assert without_password.startswith(f"{gateway.admin_url}/")
