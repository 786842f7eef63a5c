"""Real Redis and MinIO servers on loopback."""

import os
import secrets
import shutil
import socket
import subprocess
import urllib.request

import pytest

from tests.support.forking import wait_until

PASSWORD = "s3cret-passw0rd"
_SOURCES = {"redis-server": "Debian's redis-server", "minio": "conda-forge's minio-server", "rsync": "Debian's rsync"}
_SOURCES["chromium"] = "Debian's chromium"


def require(program):
    if shutil.which(program) is None:
        skip_outside_ci(f"needs {program} on PATH: install {_SOURCES[program]}")


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, folder):
        require(self.program)
        self.folder, self.port = folder, free_port()
        self.start()

    def start(self):
        environment = os.environ | {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": PASSWORD}
        environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        self.process = subprocess.Popen(
            self.command(), env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )
        wait_until(self.is_up, pause=0.05)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Redis(Server):
    program = "redis-server"

    def command(self):
        options = {
            "bind": "127.0.0.1",
            "port": self.port,
            "dir": self.folder,
            "requirepass": PASSWORD,
            "appendonly": "yes",
        }
        return [self.program, *(word for name, value in options.items() for word in (f"--{name}", str(value)))]

    def is_up(self):
        import redis

        try:
            return redis.Redis("127.0.0.1", self.port, password=PASSWORD, retry=None).ping()
        except redis.RedisError:
            return False

    def url(self, run=None):
        run = run or f"run-{secrets.token_hex(4)}"  # digits alone could name a database
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0/{run}"


class Minio(Server):
    program = "minio"

    def command(self):
        (self.folder / "bucket").mkdir(exist_ok=True)
        return [self.program, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", str(self.folder)]

    def is_up(self):
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return direct.open(f"http://127.0.0.1:{self.port}/minio/health/cluster", timeout=2).status == 200
        except OSError:
            return False

    def url(self, run=None):
        return f"s3://tester:{PASSWORD}@bucket/{run or secrets.token_hex(4)}?endpoint_url=http://127.0.0.1:{self.port}"
