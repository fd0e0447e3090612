"""Passes connections on from an address of its own, as a load balancer does."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class Balancer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.url, self.target = f"http://127.0.0.1:{self.server_address[1]}", tuple(target.rsplit(":", 1))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection(self.target, source_address=("127.0.0.9", 0)) as server:
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    (server if source is client else client).sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
