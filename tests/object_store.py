"""A real S3 server on loopback: SeaweedFS, behind a relay that counts and can act on requests."""

import contextlib
import json
import shutil
import socket
import subprocess
import threading
import time
from urllib.parse import unquote

import pyarrow.fs
from support import ROOT

WEED = shutil.which("weed", path=ROOT / ".tools" / "bin") or shutil.which("weed")
LOOPBACK, REGION, ACCESS_KEY, SECRET_KEY = "127.0.0.1", "us-east-1", "tester", "not-for-messages"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_REGION": REGION,
    "no_proxy": LOOPBACK,
}
START_SECONDS = 60


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


class Server:
    def __init__(self, folder):
        self._folder = folder
        user = {
            "name": "tester",
            "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
            "actions": ["Admin"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        self._options = dict(zip(names, free_ports(len(names)), strict=True)) | {
            "ip": LOOPBACK,
            "ip.bind": LOOPBACK,
            "s3.ip.bind": LOOPBACK,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 16,
            "dir": ".",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        self.port = self._options["s3.port"]
        self._client = self.client(self.port)  # making one waits for all requests of the process

    def start(self):
        """Returns once an object that an earlier run wrote can be read."""
        options = [f"-{name}={value}" for name, value in self._options.items()]
        is_first = not (self._folder / "log").exists()
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [WEED, "server", *options], cwd=self._folder, stdout=log, stderr=log
            )
        deadline, client = time.monotonic() + START_SECONDS, self._client
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(OSError):
                socket.create_connection((LOOPBACK, self.port)).close()
                if is_first:
                    client.create_dir("data")
                    self.put("data/_ready", b"yes")
                if client.open_input_stream("data/_ready").read() == b"yes":
                    return
            time.sleep(0.1)
        self.kill()
        raise TimeoutError((self._folder / "log").read_text()[-3000:])

    def kill(self):
        self._process.kill()
        self._process.wait()

    def client(self, port, **options):
        given = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY} | options
        return pyarrow.fs.S3FileSystem(
            endpoint_override=f"{LOOPBACK}:{port}",
            scheme="http",
            region=REGION,
            allow_bucket_creation=True,
            **given,
        )

    def put(self, path, data):
        with self._client.open_output_stream(path) as stream:
            stream.write(data)


class Relay:
    """Passes bytes on unchanged. `on_request` sees each request's head before the server does."""

    def __init__(self, port):
        self.requests, self.on_request = [], lambda head: None
        self._listener = socket.create_server((LOOPBACK, 0))
        self._server, self.port = (LOOPBACK, port), self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._server) as server:
            replies = threading.Thread(target=self._pass, args=[server, client, None], daemon=True)
            replies.start()
            self._pass(client, server, self._note)
            replies.join()

    def _note(self, data):
        self.requests.append(head := unquote(data.decode()))
        self.on_request(head)

    @staticmethod
    def _pass(source, target, note):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while data := source.recv(1 << 20):
                if note:
                    note(data)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that accepts
        self._listener.close()
