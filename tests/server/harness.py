"""Servers on loopback: a real process, or a thread whose engine a test can hold still."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import requests
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from samebits.server.app import create_app
from samebits.server.listening import bind
from samebits.server.served import Served
from samebits.server.settings import Limits, Settings
from tests import support
from tests.evaluation.helpers import text_model

CONTEXT = 2048
PATIENCE = 120  # seconds; only a broken test waits this long
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@cache
def model_folder():
    """A tiny MoE that reads text, adds a start token and has a chat template."""
    folder = shutil.copytree(text_model(adds_bos=True), text_model(adds_bos=True) / "long")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return folder


@cache
def offline():
    """The oracle: the same model, with no server."""
    return support.load(model_folder())


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


@contextmanager
def meanwhile(function, *arguments, **options):
    pool = ThreadPoolExecutor(1)
    yield pool.submit(function, *arguments, **options)
    pool.shutdown()


def events(response):
    lines = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert lines.pop() == "[DONE]"
    return list(map(json.loads, lines))


class Client:
    def __init__(self, port, key=None):
        self.port, self.url, self.key = port, f"http://127.0.0.1:{port}", key
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def send(self, method, path, headers=None, **options):
        with requests.Session() as session:
            session.trust_env = False
            headers = self.headers | (headers or {})
            return session.request(method, self.url + path, headers=headers, timeout=PATIENCE, **options)

    def post(self, path, **body):
        return self.send("POST", path, json=body)

    def ask(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return events(response) if body.get("stream") else response.json()

    def open(self, path, unsent=0, **body):
        """A connection that has sent a request, but for some last bytes, and reads nothing."""
        data, connection = json.dumps(body).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        headers = {"Host": "localhost", "Content-Type": "application/json", "Content-Length": len(data), **self.headers}
        head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection.sendall(f"{head}\r\n".encode() + data[: len(data) - unsent])
        return connection

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.send("GET", "/metrics").text) for s in family.samples
        )
        (value,) = [
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return value


@contextmanager
def process(log, *arguments, key=None):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in support.DEVICE.items()]
    command = [sys.executable, "-m", "samebits", "serve", model_folder(), "--port=0", "--threads=1", *options]
    with log.open("w") as file:
        child = subprocess.Popen([*command, *arguments], stderr=file, env=os.environ | {"SAMEBITS_API_KEY": key or ""})
    try:
        found = until(lambda: re.search(r"http://127\.0\.0\.1:(\d+)\n", log.read_text()) or child.poll() is not None)
        assert child.poll() is None, log.read_text()
        client = Client(int(found[1]), key)
        client.child, client.log = child, log
        yield client
    finally:
        child.kill()
        child.wait()


class Brake:
    """Holds the engine's thread before each step, and notes what each step computed."""

    def __init__(self, engine):
        self.engine, self.computed, self.failure = engine, [], None
        self._permits, self.arrivals = threading.Semaphore(0), 0

    def step(self):
        self.arrivals += 1
        assert self._permits.acquire(timeout=PATIENCE)
        if self.failure:
            raise self.failure
        before = self.engine.statistics.computed_tokens
        batch = type(self.engine).step(self.engine)
        self.computed.append((len(batch), self.engine.statistics.computed_tokens - before))
        return batch

    def allow(self, steps):
        """Returns once the engine is held again."""
        goal = len(self.computed) + steps
        self._permits.release(steps)
        until(lambda: self.arrivals > goal)

    def release(self):
        self._permits.release(10**5)


@contextmanager
def threaded(llm=None, held=False, settings=None, **limits):
    llm = llm or support.load(model_folder(), max_num_batched_tokens=256)
    settings = Settings(port=0, limits=Limits(**limits), **settings or {})
    server = uvicorn.Server(uvicorn.Config(create_app(Served(llm, "tiny", {}), settings), log_config=None))
    with bind(settings) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)  # so that a reader soon falls behind
        client = Client(listener.getsockname()[1], settings.api_key)
        client.app, client.brake = server.config.app, Brake(llm.engine)
        llm.engine.step = client.brake.step
        if not held:
            client.brake.release()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started)
            yield client
        finally:
            client.brake.release()
            server.should_exit = True
            thread.join()
