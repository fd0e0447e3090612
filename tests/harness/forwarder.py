"""A TCP forwarder on loopback, which acts as a load balancer or as a faulty network."""

import contextlib
import queue
import socket
import struct
import threading
import time
from collections.abc import Iterator
from typing import Self

from harness.ports import free_port, port_of

BACKLOG = 256
READ_BYTES = 65536


class Forwarder:
    """Listens on a free port, `self.address`, and passes connections on to `target`.

    Only the port of `target` is used, on 127.0.0.1. If `source_host` is given, the
    target sees the connections come from there. Bytes take `delay_seconds` to pass
    in each direction. The traffic can be cut or stalled, until `restore` is called.
    """

    def __init__(
        self, target: str, source_host: str | None = None, delay_seconds: float = 0
    ) -> None:
        port = free_port()
        self.target = target
        self.address = f"127.0.0.1:{port}"
        self.url = f"http://{self.address}"
        self._source = (source_host, 0) if source_host else None
        self._delay_seconds = delay_seconds
        self._listener = socket.create_server(("127.0.0.1", port), backlog=BACKLOG)
        # Both sockets of every open connection.
        self._sockets: set[socket.socket] = set()
        self._is_cut = False
        # This event is clear during a stall.
        self._flowing = threading.Event()
        self._flowing.set()
        # This one is clear while only the target's bytes are held back.
        self._answering = threading.Event()
        self._answering.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cut(reset=False)
        self._flowing.set()
        self._answering.set()
        # Closing alone would not wake the thread that waits in `accept`.
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self, reset: bool) -> None:
        """Ends the open connections, by RST or else by FIN, and closes new ones."""
        self._is_cut = True
        sockets = self._sockets.copy()
        if reset:
            for connection in sockets:
                _reset_on_close(connection)
        for connection in sockets:
            _shut_down(connection)

    def stall(self) -> None:
        """Holds back all bytes, and leaves the connections open."""
        self._flowing.clear()

    def stall_answers(self) -> None:
        """Holds back the target's bytes, and still passes on those for it."""
        self._answering.clear()

    def restore(self) -> None:
        """Ends a cut or a stall."""
        self._answering.set()
        self._is_cut = False
        self._flowing.set()

    def _accept(self) -> None:
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            threading.Thread(target=self._forward, args=[client], daemon=True).start()

    def _forward(self, client: socket.socket) -> None:
        target = ("127.0.0.1", port_of(self.target))
        with (
            client,
            contextlib.suppress(OSError),
            socket.create_connection(target, source_address=self._source) as server,
        ):
            self._sockets |= {client, server}
            if not self._is_cut:
                responses = threading.Thread(
                    target=self._copy, args=[server, client, True], daemon=True
                )
                responses.start()
                self._copy(client, server)
                responses.join()
            self._sockets -= {client, server}

    def _copy(
        self, source: socket.socket, sink: socket.socket, is_answer: bool = False
    ) -> None:
        """Copies bytes until `source` ends, and then ends `sink` in the same way."""
        try:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            pieces = iter(lambda: source.recv(READ_BYTES), b"")
            if self._delay_seconds:
                pieces = _delayed(pieces, self._delay_seconds)
            for data in pieces:
                self._flowing.wait()
                if is_answer:
                    self._answering.wait()
                sink.sendall(data)
        except OSError:
            _reset_on_close(sink)
        self._flowing.wait()
        _shut_down(sink)


def _delayed(pieces: Iterator[bytes], seconds: float) -> Iterator[bytes]:
    """Yields each piece `seconds` after it came, and ends as late after the last.

    A thread reads ahead, so that one piece's delay does not add to the next one's.
    """
    arrivals: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def read_ahead() -> None:
        with contextlib.suppress(OSError):
            for piece in pieces:
                arrivals.put((time.monotonic(), piece))
        arrivals.put((time.monotonic(), b""))

    threading.Thread(target=read_ahead, daemon=True).start()
    while True:
        came_at, piece = arrivals.get()
        time.sleep(max(0, came_at + seconds - time.monotonic()))
        if not piece:
            return
        yield piece


def _reset_on_close(connection: socket.socket) -> None:
    """Makes closing the socket send RST, by setting a linger time of zero."""
    linger = struct.pack("ii", 1, 0)
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


def _shut_down(connection: socket.socket) -> None:
    """Wakes the thread that reads from the socket, which then closes it."""
    with contextlib.suppress(OSError):
        # A socket that is to send RST must not send a FIN first.
        will_reset = connection.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER)
        connection.shutdown(socket.SHUT_RD if will_reset else socket.SHUT_RDWR)
