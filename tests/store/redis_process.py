"""A real Redis server on loopback, and the ways in which it can fall ill."""

import contextlib
import shutil
import signal
import socket
import subprocess

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.cli.running import wait_until

PROGRAM = shutil.which("redis-server") or shutil.which("valkey-server")
PASSWORD = "hunter2"


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 1))
        self.start()

    def start(self):
        options = f"--bind 127.0.0.1 --port {self.port} --requirepass {PASSWORD} --save".split()
        self.process = subprocess.Popen([PROGRAM, *options, ""], stdout=subprocess.DEVNULL)
        wait_until(self.is_listening)

    def is_listening(self):
        assert self.process.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def away(self):
        """It comes back empty, unless it was told to SAVE."""
        self.kill()
        yield
        self.start()

    @contextlib.contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        yield
        self.process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def full(self):
        self.client.config_set("maxmemory", 1)
        yield
        self.client.config_set("maxmemory", 0)

    @contextlib.contextmanager
    def replica(self):
        """Of a primary that never answers, so it keeps its data."""
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            self.client.replicaof(*deaf.getsockname())
            yield
            self.client.replicaof("NO", "ONE")
