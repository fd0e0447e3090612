"""TCP forwarders on loopback that can be cut or stalled."""

import contextlib
import socket
import struct
import threading

from common import lasting_port


class Wire:
    def __init__(self, target: int) -> None:
        self.target, self.port = target, lasting_port()
        self.address = f"127.0.0.1:{self.port}"
        self.listener = socket.create_server(("127.0.0.1", self.port), backlog=256)
        self.ends: set[socket.socket] = set()
        self.is_cut, self.flowing = False, threading.Event()
        self.flowing.set()
        threading.Thread(target=self.accept, daemon=True).start()

    def cut(self, reset: bool) -> None:
        """Ends the open connections, by RST or else by FIN, and new ones until it is mended."""
        self.is_cut = True
        ends = self.ends.copy()
        for end in ends if reset else []:
            doom(end)
        for end in ends:
            hang_up(end)

    def stall(self) -> None:
        self.flowing.clear()

    def mend(self) -> None:
        self.is_cut = False
        self.flowing.set()

    def accept(self) -> None:
        while True:
            threading.Thread(target=self.serve, args=[self.listener.accept()[0]], daemon=True).start()

    def serve(self, near: socket.socket) -> None:
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as far:
            self.ends |= {near, far}
            if not self.is_cut:
                back = threading.Thread(target=self.carry, args=[far, near], daemon=True)
                back.start()
                self.carry(near, far)
                back.join()
            self.ends -= {near, far}

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        try:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self.flowing.wait()
                sink.sendall(data)
        except OSError:
            doom(sink)
        self.flowing.wait()
        hang_up(sink)


def doom(end: socket.socket) -> None:
    """Has it close with RST."""
    with contextlib.suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def hang_up(end: socket.socket) -> None:
    """Wakes its reader, whose thread then closes it. A doomed one must send no FIN before that."""
    with contextlib.suppress(OSError):
        is_doomed = end.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER)
        end.shutdown(socket.SHUT_RD if is_doomed else socket.SHUT_RDWR)
