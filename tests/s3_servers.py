"""S3 servers on loopback: moto for injected faults, and SeaweedFS as a real one."""

import contextlib
import json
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
    # With keys and a region given, the client looks for neither elsewhere.
    keys = {"key": "test", "secret": SECRET, "client_kwargs": {"region_name": "us-east-1"}}
    return {"endpoint_url": f"http://{HOST}:{port}", **keys}


@contextlib.contextmanager
def moto():
    """Yield the server's `options` and `faults`.

    A fault is called with each request and a function that serves it. It returns a response, or
    None to let the request pass.
    """
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    backend, faults = create_backend_app("s3"), []

    def app(environ, start_response):
        for fault in list(faults):
            if response := fault(Request(environ), lambda: Response.from_app(backend, environ)):
                return response(environ, start_response)
        return backend(environ, start_response)

    # One request at a time, which makes a conditional write atomic, as it is on S3.
    server = make_server(HOST, 0, app, threaded=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield SimpleNamespace(options=_options(server.port), faults=faults)
    server.shutdown()
    server.server_close()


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
        sockets = {name: stack.enter_context(socket.create_server((HOST, 0))) for name in names}
        ports = {name: own.getsockname()[1] for name, own in sockets.items()}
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
        "volume.max": 1000,  # each bucket takes several
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "users.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [program, "server", *(f"-{name}={value}" for name, value in flags.items())]
    log = folder / "log"
    with (
        log.open("wb") as file,
        subprocess.Popen(command, cwd=folder, stdout=file, stderr=file) as server,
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
