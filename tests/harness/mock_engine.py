"""An engine inside the script's own process, whose streams the script writes itself."""

import asyncio
import contextlib
import json
import re
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator

from harness.client import LAST_CHUNK, chunk

# Writes the events of one response, in HTTP's chunked encoding. The engine writes the
# headers before them, and `[DONE]` after them.
StreamWriter = Callable[[asyncio.StreamWriter], Awaitable[None]]

BACKLOG = 4096
# At Python's default, a busy engine would hold up each of the script's calls for 5 ms.
THREAD_SWITCH_SECONDS = 1e-4


@contextlib.contextmanager
def mock_engine(write_stream: StreamWriter) -> Iterator[str]:
    """Runs an OpenAI-style engine on a thread, and yields its URL.

    It answers every POST with an event stream, and any other request with a list of
    one model. As a side effect, the whole script switches threads more often.
    """
    sys.setswitchinterval(THREAD_SWITCH_SECONDS)
    listener = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
    stopped = threading.Event()

    async def serve_connection(
        reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, EOFError, asyncio.CancelledError),
        ):
            while True:
                await _answer_request(reader, writer, write_stream)

    async def serve() -> None:
        server = await asyncio.start_server(
            serve_connection, sock=listener, backlog=BACKLOG
        )
        async with server:
            await asyncio.to_thread(stopped.wait)

    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        stopped.set()
        thread.join()


async def _answer_request(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    write_stream: StreamWriter,
) -> None:
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    if length := re.search(r"(?i)content-length: (\d+)", head):
        await reader.readexactly(int(length[1]))
    writer.write(b"HTTP/1.1 200 OK\r\n")
    if head.startswith("POST"):
        writer.write(b"content-type: text/event-stream\r\n")
        writer.write(b"transfer-encoding: chunked\r\n\r\n")
        await write_stream(writer)
        writer.write(chunk(b"data: [DONE]\n\n") + LAST_CHUNK)
    else:
        body = json.dumps({"data": [{"id": "mock"}]})
        writer.write(f"content-length: {len(body)}\r\n\r\n{body}".encode())
