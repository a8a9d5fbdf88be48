"""Runs a minimal ClickHouse HTTP server, backed by chdb, on a loopback port, and prints the port."""

import base64
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import chdb

CONNECTION = chdb.connect(":memory:")
CREDENTIALS, LOG_PATH = sys.argv[1], Path(sys.argv[2])


class QueryHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        sql = "".join(parse_qs(urlsplit(self.path).query).get("query", [])) + body.decode()
        if self.headers.get("Authorization") != f"Basic {base64.b64encode(CREDENTIALS.encode()).decode()}":
            return self.send_body(403, b"Code: 516. DB::Exception: Authentication failed", 516)
        with LOG_PATH.open("ab") as log:
            log.write(self.headers["User-Agent"].encode() + b"\0" + body + b"\0")
        try:
            return self.send_body(200, CONNECTION.query(sql, "TabSeparated").bytes())
        except Exception as error:
            return self.send_body(400, str(error).encode(), str(error).split()[1].rstrip("."))

    def send_body(self, status, body, code=None):
        self.send_response(status)
        if code:
            self.send_header("X-ClickHouse-Exception-Code", str(code))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


with HTTPServer(("127.0.0.1", 0), QueryHandler) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
