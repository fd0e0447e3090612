"""Plays the one node of the cluster that .ci/kubernetes starts: kubelet.py API_URL FOLDER USHER.

The image `usher` is the binary under test, run as a local process, and no other image can be pulled. In place of a
network of its own, each pod gets a loopback address, which replaces 0.0.0.0 and 127.0.0.1 in its arguments.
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
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

API, FOLDER, USHER = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]).resolve()
NODE = "test"
TRUST = ssl.create_default_context(cafile=FOLDER / "ca.crt")
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TRUST))
TOKEN = (FOLDER / "admin.token").read_text().strip()
# The Rust tests keep to 127.1 through 127.250.
ADDRESSES = (f"127.251.{(os.getpid() + n // 250) % 250}.{1 + n % 250}" for n in itertools.count())


def call(method, path, body=None):
    """Returns None if the object is gone, or has been replaced."""
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": kind}
    request = urllib.request.Request(f"{API}/api/v1/{path}", body and json.dumps(body).encode(), headers, method=method)
    try:
        with OPENER.open(request, timeout=30) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        if error.code in (404, 409):
            return None
        raise RuntimeError(error.read()) from error


class Pod:
    def __init__(self, pod):
        self.name, self.uid, namespace = (pod["metadata"][key] for key in ("name", "uid", "namespace"))
        self.namespace = f"namespaces/{namespace}"
        self.containers = pod["spec"]["containers"]
        self.ip = next(ADDRESSES)
        self.processes = {}
        self.reported = None
        self.kill_at = None

    def sync(self, pod):
        path = f"{self.namespace}/pods/{self.name}"
        if "deletionTimestamp" in pod["metadata"]:
            if self.kill_at is None:
                self.kill_at = time.monotonic() + pod["metadata"]["deletionGracePeriodSeconds"]
                self.signal(signal.SIGTERM)
            if time.monotonic() >= self.kill_at:
                self.signal(signal.SIGKILL)
            if all(process.poll() is not None for process in self.processes.values()):
                call("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}})
        elif pod["status"]["phase"] == "Failed":
            # A test has evicted it, as a node that is short of memory would.
            self.signal(signal.SIGKILL)
        elif (status := self.status()) != self.reported:
            call("PATCH", f"{path}/status", {"status": status})
            self.reported = status

    def status(self):
        states = [self.state(container) for container in self.containers]
        kinds = {kind for state in states for kind in state}
        return {
            "phase": "Pending" if "waiting" in kinds else "Running" if "running" in kinds else "Failed",
            "podIP": self.ip,
            "podIPs": [{"ip": self.ip}],
            "containerStatuses": [
                {"name": it["name"], "image": it["image"], "ready": "running" in state, "state": state}
                for it, state in zip(self.containers, states, strict=True)
            ],
        }

    def state(self, container):
        name, image = container["name"], container["image"]
        if image.split(":")[0] != "usher":
            return {"waiting": {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{image}"'}}
        if name not in self.processes:
            try:
                self.processes[name] = self.run(container)
            except LookupError as missing:
                return {"waiting": {"reason": "CreateContainerConfigError", "message": str(missing)}}
        if (code := self.processes[name].poll()) is None:
            return {"running": {}}
        return {
            "terminated": {"exitCode": 128 - code if code < 0 else code, "reason": "Error" if code else "Completed"}
        }

    def run(self, container):
        env = {variable["name"]: self.value(variable) for variable in container.get("env", [])}
        words = [re.sub(r"\$\((\w+)\)", lambda it: env.get(it[1], it[0]), word) for word in container["args"]]
        words = [re.sub(r"\b(0\.0\.0\.0|127\.0\.0\.1):", f"{self.ip}:", word) for word in words]
        env["SSL_CERT_FILE"] = os.devnull
        with log_of(self.name, container["name"]).open("w") as log:
            return subprocess.Popen([USHER, *words], env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def value(self, variable):
        match variable.get("valueFrom"):
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return self.ip
            case {"secretKeyRef": {"name": name, "key": key}}:
                if secret := call("GET", f"{self.namespace}/secrets/{name}"):
                    return base64.b64decode(secret["data"][key]).decode()
                raise LookupError(f'secret "{name}" not found')
        return variable["value"]

    def signal(self, number):
        for process in self.processes.values():
            process.send_signal(number)

    def end(self):
        self.signal(signal.SIGKILL)
        for process in self.processes.values():
            process.wait()


def log_of(pod, container):
    return FOLDER / f"{pod}.{container}.output"


class Logs(BaseHTTPRequestHandler):
    """The API server passes requests for logs on to this, as /containerLogs/NAMESPACE/POD/CONTAINER."""

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        log, query = log_of(*url.path.split("/")[-2:]), dict(urllib.parse.parse_qsl(url.query))
        if not log.exists():
            return self.send_error(400)
        self.send_response(200)
        self.end_headers()
        self.wfile.writelines(log.read_bytes().splitlines(keepends=True)[-int(query.get("tailLines", 0)) :])

    def log_message(self, *_):
        pass


def register():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(FOLDER / "server.crt", FOLDER / "server.key")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Logs)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    status = {
        "capacity": {"cpu": "64", "memory": "256Gi", "pods": "100"},
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": server.server_port}},
    }
    call("POST", "nodes", {"metadata": {"name": NODE}, "status": status})
    # No controller runs that would lift the taint of a new node.
    call("PATCH", f"nodes/{NODE}", {"spec": {"taints": None}})


def main():
    stop, pods = threading.Event(), {}
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    register()
    try:
        while not stop.wait(0.2):
            bound = call("GET", f"pods?fieldSelector=spec.nodeName={NODE}")["items"]
            bound = {pod["metadata"]["uid"]: pod for pod in bound}
            for uid in pods.keys() - bound.keys():
                pods.pop(uid).end()
            for uid, pod in bound.items():
                if uid not in pods:
                    pods[uid] = Pod(pod)
                pods[uid].sync(pod)
    finally:
        for pod in pods.values():
            pod.end()


main()
