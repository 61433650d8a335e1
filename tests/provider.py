"""An HTTP service on loopback, whose answers a test chooses."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG_UP = None


class Provider(ThreadingHTTPServer):
    """`answer` is a status, headers and a body, or `HANG_UP`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.answer = f"http://127.0.0.1:{self.server_port}", (200, {}, {})
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if self.server.answer is not HANG_UP:
            status, headers, body = self.server.answer
            data = json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass
