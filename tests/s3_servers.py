"""S3 servers on loopback: moto for injected faults, and SeaweedFS as a real one."""

import contextlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import fsspec

HOST = "127.0.0.1"
SECRET = "not-for-logs"


def _options(port):
    # With keys and a region given, the client looks for neither elsewhere. Plain HTTP has no
    # certificate to verify, and saying so spares each client the loading of all root certificates.
    client = {"region_name": "us-east-1", "verify": False}
    keys = {"key": "test", "secret": SECRET, "client_kwargs": client}
    return {"endpoint_url": f"http://{HOST}:{port}", **keys}


class _KeepAliveHandler(http.server.BaseHTTPRequestHandler):
    """Passes requests to `server.answer`. Werkzeug's server would reconnect for every request."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        from werkzeug.test import create_environ

        path, _, query = self.path.partition("?")
        environ = create_environ(
            path,
            f"http://{self.headers['Host']}",
            query,
            self.command,
            headers=self.headers.items(),
            data=self.rfile.read(int(self.headers.get("Content-Length", 0))),
        )
        response = self.server.answer(environ)
        body = b"" if self.command == "HEAD" else response.get_data()
        if self.command != "HEAD":
            response.content_length = len(body)
        self.send_response_only(response.status_code)
        for name, value in response.headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = serve  # noqa: N815

    def handle(self):
        with contextlib.suppress(ConnectionError):  # a client's process may end at any time
            super().handle()


@contextlib.contextmanager
def moto():
    """Yield the server's `options` and its list of `faults`.

    A fault is called with each request and a function that serves it. It returns a response, or
    None to let the request pass.
    """
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug import Request, Response

    backend, faults, lock = create_backend_app("s3"), [], threading.Lock()

    def answer(environ):
        def serve():
            return Response.from_app(backend, environ, buffered=True)

        with lock:  # one request at a time, which makes a conditional write atomic, as it is on S3
            for fault in list(faults):
                if response := fault(Request(environ), serve):
                    return response
            return serve()

    with http.server.ThreadingHTTPServer((HOST, 0), _KeepAliveHandler) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(options=_options(server.server_port), faults=faults)
        server.shutdown()


def refusal(status, code):
    """Return S3's response for an error."""
    from werkzeug import Response

    return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)


def find_seaweedfs():
    installed = Path(__file__).parent.parent / "build" / "seaweedfs" / "bin"
    return shutil.which("weed", path=installed) or shutil.which("weed")


@contextlib.contextmanager
def seaweedfs(program, folder):
    """Yield the options of a server that keeps its files in `folder` and contacts no other host."""
    names = [
        f"{service}.port{kind}"
        for service in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(_reserved_port()) for name in names}
        yield from _run_seaweedfs(program, folder, ports)


@contextlib.contextmanager
def _reserved_port():
    """Yield a port on which a server can listen, and which Linux gives to no other socket.

    A port that was only free a moment ago could go to one of the server's own connections.
    """
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind((HOST, 0))
        yield held.getsockname()[1]


def _run_seaweedfs(program, folder, ports):
    keys = {"accessKey": "test", "secretKey": SECRET}
    user = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    flags = ports | {
        "ip": HOST,
        "ip.bind": HOST,
        "dir": folder,
        "master.telemetry": "false",
        "master.electionTimeout": "1s",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 1000,  # each bucket takes one
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "users.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [program, "server", *(f"-{name}={value}" for name, value in flags.items())]
    # By default, it would create seven volumes for each bucket.
    env = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    log = folder / "log"
    with (
        log.open("wb") as file,
        subprocess.Popen(command, cwd=folder, env=env, stdout=file, stderr=file) as server,
    ):
        try:
            _wait_until_ready(server, ports["s3.port"], log)
            yield _options(ports["s3.port"])
        finally:
            server.kill()
            for port in ports.values():  # no flag moves these
                for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    path.unlink()


def _wait_until_ready(server, port, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            socket.create_connection((HOST, port)).close()
            fs = fsspec.filesystem("s3", **_options(port))
            fs.makedirs("ready", exist_ok=True)
            fs.pipe_file("ready/ready", b"ready")
            return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
