"""Servers on loopback."""

import hashlib
import json
import logging
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextmanager
def serving(answer, commit=lambda path: "c" * 40):
    """Serve `answer(path, body)`: bytes, JSON data, or None for a 404."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = answer(unquote(urlsplit(self.path).path), sent)
            status = 404 if body is None else 200
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit(self.path)}
            if status == 404:
                headers["X-Error-Code"] = "EntryNotFound"
            elif span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                status, body = 206, body[int(span[1]) : int(span[2] or len(body)) + 1]
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def s3_server():
    """Yield the variables that lead to an S3 server with the bucket `bucket`, and a file system on it."""
    import s3fs
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    files = s3fs.S3FileSystem(
        key="dummy_key_id", secret="dummy_secret", endpoint_url=endpoint, use_listings_cache=False
    )
    files.mkdir("bucket")
    variables = {"AWS_ACCESS_KEY_ID": files.key, "AWS_SECRET_ACCESS_KEY": files.secret, "AWS_ENDPOINT_URL": endpoint}
    try:
        yield variables, files
    finally:
        files.rm("bucket", recursive=True)  # servers in one process share their state
        server.stop()
