"""S3 and web servers on this machine, for tests and benchmarks. Nothing that uses them can reach any other host."""

import logging
import os
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import fsspec

KEY = "dummy-key-id"
SECRET = "dummy/secret+value"


@contextmanager
def s3_server():
    """Its `storage_options`."""
    with s3_endpoint() as endpoint, only_this_s3(endpoint) as options:
        yield options


@contextmanager
def s3_endpoint(delay=0.0):
    """The address of an S3 server that waits `delay` seconds before each answer."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = DomainDispatcherApplication(create_backend_app)
    server = make_server("127.0.0.1", 0, lambda *request: time.sleep(delay) or application(*request), threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def only_this_s3(endpoint):
    """The `storage_options` for a server. The environment names it too, so that a call that drops them stays here."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))} | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    try:
        with patch.dict(os.environ, environment, clear=True):
            yield {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
    finally:
        fsspec.get_filesystem_class("s3").clear_instance_cache()


class WebServer(ThreadingHTTPServer):
    """It serves `pages`, by their path and query, after `delay` seconds. It notes each request and how many overlap."""

    request_queue_size = 128

    def __init__(self, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Page)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages = {}
        self.delay = delay
        self.requests = []
        self.waiting = set()
        self.most_waiting = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Page(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path))
        server.waiting.add(self)
        server.most_waiting = max(server.most_waiting, len(server.waiting))
        time.sleep(server.delay)
        server.waiting.remove(self)
        page = server.pages.get(self.path)
        body = memoryview(page or b"")
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            body = body[int(span[1]) : int(span[2]) + 1]
        self.send_response(404 if page is None else 206 if span else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hash(page)}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
