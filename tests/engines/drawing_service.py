"""A plain HTTP service that knows nothing of usher or of OpenAI's API.

Usage: drawing_service.py PORT

`POST /render?color=COLOR` draws the body's text into an SVG file in the working
folder, and `GET /files/NAME` returns that file. `GET /ping` and `GET /settings` answer
200.
"""

import html
import json
import secrets
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

# Pictures are kept on disk, so that they outlast a scale to zero.
PICTURES = Path("pictures")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        picture = PICTURES / Path(self.path).name
        if self.path in ("/ping", "/settings"):
            self.answer(200, "text/plain", "ok")
        elif self.path.startswith("/files/") and picture.is_file():
            self.answer(200, "image/svg+xml", picture.read_text())
        else:
            self.answer(404, "text/plain", "no such page")

    def do_POST(self) -> None:
        text = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        url = urlsplit(self.path)
        if url.path != "/render":
            self.answer(404, "text/plain", "no such page")
            return
        color = parse_qs(url.query).get("color", ["black"])[0]
        name = f"{secrets.token_hex(8)}.svg"
        (PICTURES / name).write_text(
            f'<svg><text fill="{html.escape(color)}">{html.escape(text)}</text></svg>'
        )
        # The headers let a test see whether a client's secrets came this far.
        reply = {"path": f"/files/{name}", "headers": self.headers.items()}
        self.answer(201, "application/json", json.dumps(reply))

    def answer(self, status: int, content_type: str, text: str) -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    PICTURES.mkdir(exist_ok=True)
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
