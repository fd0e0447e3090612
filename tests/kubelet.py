"""Plays the kubelet of the only node in the cluster that .ci/kubernetes starts.

    kubelet.py API_URL FOLDER USHER

FOLDER has the cluster's certificates and its admin token. A container of the image
`usher` runs the binary USHER as a local process, and no other image can be pulled.
Pulls of `usher:flaky` fail for as long as FOLDER has the file `registry-down`. In place
of a network of its own, each pod gets a loopback address, which replaces 0.0.0.0 and
127.0.0.1 in its containers' arguments. A pod with the label `ipv6` is told that its
address is ::1.
"""

import base64
import itertools
import json
import os
import re
import signal
import ssl
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

API_URL = sys.argv[1]
FOLDER = Path(sys.argv[2])
USHER = Path(sys.argv[3]).resolve()
NODE_NAME = "test"
SYNC_SECONDS = 0.2
ADMIN_TOKEN = (FOLDER / "admin.token").read_text().strip()
API_OPENER = urllib.request.build_opener(
    urllib.request.ProxyHandler({}),
    urllib.request.HTTPSHandler(
        context=ssl.create_default_context(cafile=FOLDER / "ca.crt")
    ),
)

# An object of the Kubernetes API, or a part of one.
Json = dict[str, Any]


def pod_addresses() -> Iterator[str]:
    """Yields addresses in 127.251.0.0/16. The Rust tests use 127.1 to 127.250."""
    for number in itertools.count():
        # The process id keeps two clusters on one machine apart.
        subnet = (os.getpid() + number // 250) % 250
        yield f"127.251.{subnet}.{1 + number % 250}"


def call_api(method: str, path: str, body: Json | None = None) -> Any:
    """Returns the API server's answer, or None if the object is gone or replaced."""
    is_patch = method == "PATCH"
    headers = {
        "Authorization": f"Bearer {ADMIN_TOKEN}",
        "Content-Type": "application/merge-patch+json"
        if is_patch
        else "application/json",
    }
    data = None if body is None else json.dumps(body).encode()
    url = f"{API_URL}/api/v1/{path}"
    request = urllib.request.Request(url, data, headers, method=method)
    try:
        with API_OPENER.open(request, timeout=30) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        if error.code in (404, 409):
            return None
        raise RuntimeError(error.read()) from error


class Pod:
    """A pod on this node, with a process for each container that has started."""

    def __init__(self, pod: Json, ip: str) -> None:
        self.name = pod["metadata"]["name"]
        self.uid = pod["metadata"]["uid"]
        self.namespace_path = f"namespaces/{pod['metadata']['namespace']}"
        self.path = f"{self.namespace_path}/pods/{self.name}"
        self.containers = pod["spec"]["containers"]
        self.ip = ip
        self.is_ipv6 = "ipv6" in pod["metadata"].get("labels", {})
        # The processes, by the name of their container.
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.reported_status: Json | None = None
        # Once the pod is being deleted, this is when its grace period ends.
        self.kill_at: float | None = None

    def sync(self, pod: Json) -> None:
        """Makes the processes match the API's object, and reports any change."""
        if "deletionTimestamp" in pod["metadata"]:
            self.continue_deleting(pod["metadata"]["deletionGracePeriodSeconds"])
        elif pod["status"]["phase"] == "Failed":
            # Either every container has ended, or a test has evicted the pod, as a
            # node that is short of memory would.
            self.send_signal(signal.SIGKILL)
        else:
            states = [self.sync_container(container) for container in self.containers]
            status = self.status_of(states)
            if status != self.reported_status:
                call_api("PATCH", f"{self.path}/status", {"status": status})
                self.reported_status = status

    def continue_deleting(self, grace_seconds: float) -> None:
        if self.kill_at is None:
            self.kill_at = time.monotonic() + grace_seconds
            self.send_signal(signal.SIGTERM)
        if time.monotonic() >= self.kill_at:
            self.send_signal(signal.SIGKILL)
        if all(process.poll() is not None for process in self.processes.values()):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}}
            call_api("DELETE", self.path, options)

    def status_of(self, container_states: list[Json]) -> Json:
        """Returns the pod's status, given the state of each of its containers."""
        if any("waiting" in state for state in container_states):
            phase = "Pending"
        elif any("running" in state for state in container_states):
            phase = "Running"
        else:
            phase = "Failed"
        container_statuses = [
            {
                "name": container["name"],
                "image": container["image"],
                "ready": "running" in state,
                "state": state,
            }
            for container, state in zip(self.containers, container_states, strict=True)
        ]
        return {
            "phase": phase,
            "podIP": self.ip,
            "podIPs": [{"ip": self.ip}],
            "containerStatuses": container_statuses,
        }

    def sync_container(self, container: Json) -> Json:
        """Starts a container if it has not started yet, and returns its state."""
        name = container["name"]
        image = container["image"]
        if image.split(":")[0] != "usher":
            message = f'Back-off pulling image "{image}": ErrImagePull: not found'
            return waiting("ImagePullBackOff", message)
        if image == "usher:flaky" and (FOLDER / "registry-down").exists():
            return waiting("ErrImagePull", "failed to copy: unexpected EOF")
        if name not in self.processes:
            try:
                self.processes[name] = self.start_container(container)
            except LookupError as missing:
                return waiting("CreateContainerConfigError", str(missing))
        code = self.processes[name].poll()
        if code is None:
            return {"running": {}}
        # For a death by signal N, Python gives -N and Kubernetes gives 128 + N.
        exit_code = 128 - code if code < 0 else code
        reason = "Error" if code else "Completed"
        return {"terminated": {"exitCode": exit_code, "reason": reason}}

    def start_container(self, container: Json) -> subprocess.Popen[bytes]:
        variables = container.get("env", [])
        env = {variable["name"]: self.value_of(variable) for variable in variables}
        arguments = [self.expand(argument, env) for argument in container["args"]]
        # An image may have no certificate authorities, so the machine's are hidden.
        env["SSL_CERT_FILE"] = os.devnull
        with log_of(self.name, container["name"]).open("w") as log:
            return subprocess.Popen(
                [USHER, *arguments],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def expand(self, argument: str, env: dict[str, str]) -> str:
        """Fills in `$(VARIABLE)` as Kubernetes does, and the pod's own address."""
        argument = re.sub(
            r"\$\((\w+)\)", lambda match: env.get(match[1], match[0]), argument
        )
        return re.sub(r"\b(0\.0\.0\.0|127\.0\.0\.1):", f"{self.ip}:", argument)

    def value_of(self, variable: Json) -> str:
        """Returns a variable's value, or raises LookupError for a missing secret."""
        match variable.get("valueFrom"):
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return "::1" if self.is_ipv6 else self.ip
            case {"secretKeyRef": {"name": name, "key": key}}:
                secret = call_api("GET", f"{self.namespace_path}/secrets/{name}")
                if secret is None:
                    raise LookupError(f'secret "{name}" not found')
                return base64.b64decode(secret["data"][key]).decode()
        return str(variable["value"])

    def send_signal(self, number: signal.Signals) -> None:
        for process in self.processes.values():
            process.send_signal(number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        for process in self.processes.values():
            process.wait()


def waiting(reason: str, message: str) -> Json:
    return {"waiting": {"reason": reason, "message": message}}


def log_of(pod: str, container: str) -> Path:
    return FOLDER / f"{pod}.{container}.output"


class LogHandler(BaseHTTPRequestHandler):
    """Serves /containerLogs/NAMESPACE/POD/CONTAINER, which the API server asks for."""

    def do_GET(self) -> None:
        url = urllib.parse.urlsplit(self.path)
        pod, container = url.path.split("/")[-2:]
        log = log_of(pod, container)
        if not log.exists():
            self.send_error(400)
            return
        lines = log.read_bytes().splitlines(keepends=True)
        query = dict(urllib.parse.parse_qsl(url.query))
        if "tailLines" in query:
            lines = lines[-int(query["tailLines"]) :]
        self.send_response(200)
        self.end_headers()
        self.wfile.writelines(lines)

    def log_message(self, format: str, *arguments: object) -> None:
        pass


def start_log_server() -> int:
    """Serves the containers' logs over TLS, and returns the port."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(FOLDER / "server.crt", FOLDER / "server.key")
    server = ThreadingHTTPServer(("127.0.0.1", 0), LogHandler)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def register_node(log_port: int) -> None:
    status = {
        "capacity": {"cpu": "64", "memory": "256Gi", "pods": "100"},
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": log_port}},
    }
    call_api("POST", "nodes", {"metadata": {"name": NODE_NAME}, "status": status})
    # A new node is tainted as not ready, and no controller runs that would lift that.
    call_api("PATCH", f"nodes/{NODE_NAME}", {"spec": {"taints": None}})


def main() -> None:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    register_node(start_log_server())
    addresses = pod_addresses()
    pods_by_uid: dict[str, Pod] = {}
    try:
        while not stop.wait(SYNC_SECONDS):
            listed = call_api("GET", f"pods?fieldSelector=spec.nodeName={NODE_NAME}")
            scheduled = {pod["metadata"]["uid"]: pod for pod in listed["items"]}
            for uid in pods_by_uid.keys() - scheduled.keys():
                pods_by_uid.pop(uid).kill()
            for uid, pod in scheduled.items():
                if uid not in pods_by_uid:
                    pods_by_uid[uid] = Pod(pod, next(addresses))
                pods_by_uid[uid].sync(pod)
    finally:
        for running_pod in pods_by_uid.values():
            running_pod.kill()


if __name__ == "__main__":
    main()
