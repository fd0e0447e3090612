"""nginx buffers a reply by default, and usher has to tell it not to for a stream."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from apis import COMPLETIONS
from clients import Client, in_background
from harness.client import chunk
from harness.gateway import API_KEY
from harness.mock_engine import mock_engine
from harness.nginx import NGINX, start_nginx
from harness.ports import free_address
from pools import MODES, Pool


def start_plain_nginx(testbed, upstream_url):
    """Starts an nginx that has nothing but `proxy_pass`, and returns its URL."""
    if not NGINX:
        pytest.skip("nginx is not installed")
    address = free_address()
    server = f"listen {address}; location / {{ proxy_pass {upstream_url}; }}"
    return start_nginx(testbed, address, f"server {{ {server} }}").url


@pytest.mark.parametrize("mode", MODES)
def test_a_stream_through_nginx_is_not_buffered(testbed, mode):
    # A real engine soon fills nginx's buffer, so only timing could show the delay.
    # This engine sends its second token only once the client has the first.
    first_token_arrived = threading.Event()

    async def write_stream(writer):
        for finish_reason in [None, "length"]:
            choice = {"index": 0, "text": "word", "finish_reason": finish_reason}
            writer.write(
                chunk(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            )
            await asyncio.to_thread(first_token_arrived.wait)

    with mock_engine(write_stream) as url:
        pool = Pool(testbed, mode, [SimpleNamespace(url=url)])
        nginx_url = start_plain_nginx(testbed, pool.gateway.url)
        client = Client(nginx_url, API_KEY, pool.endpoint)

        def read_stream():
            reply = client.begin(COMPLETIONS, 2, stream=True)
            next(reply.result)
            first_token_arrived.set()
            return reply.finish()

        future = in_background(read_stream)
        try:
            # After 20 s, usher would end the stream as hung, which flushes the buffer.
            assert first_token_arrived.wait(15)
        finally:
            first_token_arrived.set()
        assert COMPLETIONS.is_whole(future.result().events())
