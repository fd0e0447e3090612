"""Checks against real engines, clients and services. `.ci/run` installs them and sets the variables read here."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import requests
from common import free_address

USHER = os.environ.get("USHER", str(Path(__file__).parents[2] / "target/release/usher"))
KEY, JOIN_TOKEN = "the-api-key", "the-join-token"
JOINABLE = f'name = "llm"\njoin_token = "{JOIN_TOKEN}"'
# Everything here is on loopback, whatever proxy the machine has.
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "*"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Shows how each server's log ended when a test fails, since CI keeps no files."""
    report = yield
    if report.failed and (folder := item.funcargs.get("tmp_path")):
        report.sections += [(f"end of {log.name}", end_of(log)) for log in sorted(folder.glob("*.log"))]
    return report


def end_of(log):
    return "\n".join(log.read_text(errors="replace").splitlines()[-5:])


def needed_file(variable, *parts):
    path = Path(os.environ.get(variable, "/not-set"), *parts)
    if not path.exists():
        pytest.skip(f"${variable} does not lead to {path.name}")
    return str(path)


def needed_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except requests.ConnectionError:
            pass
        time.sleep(0.05)
    pytest.fail("waited in vain")


def metric(url, series):
    lines = requests.get(f"{url}/metrics").text.splitlines()
    return float(next(line for line in lines if line.startswith(f"{series} ")).split()[-1])


class Processes:
    def __init__(self, folder):
        self.folder, self.running = folder, []

    def start(self, *command):
        with open(self.folder / f"{len(self.running)}.log", "w") as log:
            self.running.append(subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log))

    def stop(self):
        for process in reversed(self.running):
            process.kill()
            process.wait()


class Pool(Processes):
    """A gateway with an endpoint `llm`."""

    def __init__(self, folder):
        super().__init__(folder)
        listen, admin = free_address(), free_address()
        self.url, self.admin, self.size = f"http://{listen}", f"http://{admin}", 0
        self.target = ["--gateway", self.url, "--endpoint", "llm", "--api-key", KEY]
        secrets = ["--api-key", KEY, "--join-token", JOIN_TOKEN]
        self.start(USHER, "serve", "--listen", listen, "--admin-listen", admin, "--endpoint", "llm", *secrets)

    def add_worker(self, engine, *flags):
        place = ["--gateway", self.url, "--endpoint", "llm", "--join-token", JOIN_TOKEN, "--listen", "127.0.0.1:0"]
        self.start(USHER, "worker", *place, "--engine", engine, *flags)
        self.size += 1
        eventually(lambda: [worker["state"] for worker in self.workers()] == ["ready"] * self.size)

    def add_simulated_worker(self):
        address = free_address()
        self.start(USHER, "engine", "--listen", address)
        self.add_worker(address)

    def workers(self):
        return requests.get(f"{self.admin}/api/status").json()["endpoints"][0]["workers"]

    def ticket(self):
        return requests.post(f"{self.url}/route/", json={"endpoint": "llm", "api_key": KEY, "cost": 16}).json()


@pytest.fixture
def pool(tmp_path):
    pool = Pool(tmp_path)
    yield pool
    pool.stop()


class Gateway(Processes):
    """A gateway that reads usher.toml. `endpoint` continues the table of its first endpoint, which `first` opens."""

    stop_seconds = 60

    def __init__(self, folder, first='name = "llm"'):
        super().__init__(folder)
        self.listen, self.first, self.process = free_address(), first, None
        self.url, self.admin = f"http://{self.listen}", f"http://{free_address()}"

    def configure(self, endpoint="", top=""):
        (self.folder / "usher.toml").write_text(f"""
            listen = "{self.listen}"
            admin_listen = "{self.admin.removeprefix("http://")}"
            keys = [{{ name = "app", secret = "{KEY}" }}]
            {top}
            [[endpoints]]
            {self.first}
            {endpoint}
        """)

    def serve(self, endpoint="", top=""):
        """Kills the last gateway if it still runs, as a crash would."""
        if self.process:
            self.process.kill()
            self.process.wait()
        self.configure(endpoint, top)
        self.start(USHER, "serve")
        self.process = self.running[-1]
        eventually(lambda: self.process.poll() is not None or requests.get(self.admin) is not None)
        assert self.process.returncode is None, "the gateway ended as it started"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """By SIGTERM first, so that the gateway stops the workers that it launched."""
        try:
            if self.process:
                self.process.terminate()
                self.process.wait(self.stop_seconds)
        finally:
            super().stop()

    def start_engine(self, *flags):
        address = free_address()
        self.start(USHER, "engine", "--listen", address, *flags)
        eventually(lambda: requests.get(f"http://{address}/health").ok)
        return f"http://{address}"

    def status(self):
        return requests.get(f"{self.admin}/api/status").json()["endpoints"][0]

    def workers(self, field):
        return [worker[field] for worker in self.status()["workers"]]


@pytest.fixture
def load(tmp_path):
    """Runs `usher load`, and returns its first stage."""

    def run(*arguments):
        subprocess.run([USHER, "load", "--json", tmp_path / "load.json", *map(str, arguments)], check=True, timeout=900)
        return json.loads((tmp_path / "load.json").read_text())["stages"][0]

    return run


def start_llama(servers, *more):
    """The URL of a new llama.cpp server that runs SmolLM2."""
    command = [needed_file("LLAMA_SERVER"), "-m", needed_file("SMOLLM2_GGUF"), "-a", "smollm2", "--host", "127.0.0.1"]
    flags = "--offline --no-ui -t 1 -c 8192 -np 4 --metrics --cache-ram 0".split()
    url = f"http://{free_address()}"
    servers.start(*command, "--port", url.rsplit(":", 1)[1], *flags, *more)
    eventually(lambda: requests.get(f"{url}/health").ok)
    return url


@pytest.fixture(scope="session")
def llamas(tmp_path_factory):
    servers = Processes(tmp_path_factory.mktemp("llama"))
    try:
        yield [start_llama(servers) for _ in range(2)]
    finally:
        servers.stop()
