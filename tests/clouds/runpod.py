#!/usr/bin/env python3
"""A mock of RunPod's REST API v2 on loopback, whose pods are local processes.

It checks each call and each of its own replies against RunPod's OpenAPI file, if
$OUTSIDE_DATA has it as data/openapi/runpod-v2.json. A create really runs its command,
as this user and outside any container.
"""

import json
import math
import shlex
import sys
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))

import runpod_spec
import standalone
from calls import Call, Reply
from injected import Fault
from machines import Machine, Offer, Order
from mock_cloud import ACCOUNT_KEY, UNKNOWN_STATE, MockCloud, Refusal
from rate_limits import Window

GPU_IDS = {
    "RTX 3060": "NVIDIA GeForce RTX 3060",
    "RTX 4090": "NVIDIA GeForce RTX 4090",
    "L40S": "NVIDIA L40S",
    "H100 SXM": "NVIDIA H100 80GB HBM3",
}
CLOUDS = ("SECURE", "COMMUNITY")
DATA_CENTER = "EU-SE-1"
STATUSES = {
    "loading": "PROVISIONING",
    "running": "RUNNING",
    "stopped": "EXITED",
    "broken": "ERROR",
}
MOST_VARIABLES = 50
CALLS_PER_MINUTE = 60
NO_CAPACITY = "There are no longer any instances available with these specifications."


class RunPod(MockCloud):
    name = "runpod"
    base_path = "/v2"
    routes = {
        r"GET /v2/catalog/gpus": "search",
        r"POST /v2/pods": "create",
        r"GET /v2/pods": "list_pods",
        r"GET /v2/pods/(\w+)": "show",
        r"POST /v2/pods/(\w+)/action": "act",
        r"DELETE /v2/pods/(\w+)": "destroy",
        r"GET /v2/pods/(\w+)/logs": "stream_logs",
    }

    def __init__(self, folder: Path, seed: int = 0, port: int = 0) -> None:
        super().__init__(folder, seed, port)
        self._has_spec = runpod_spec.SPEC_FILE.exists()
        self._window = Window(CALLS_PER_MINUTE, 60)

    def error(self, status: int, detail: str) -> Reply:
        body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
        return Reply(status, body, "application/problem+json")

    def admit(self, call: Call) -> None:
        if self._owner_of(call.key):
            if call.action in ("create", "list_pods"):
                raise Refusal(self.error(403, "access denied"))
        elif call.key != ACCOUNT_KEY:
            raise Refusal(self.error(401, "invalid bearer token"))
        if self._has_spec:
            runpod_spec.check_call(call)

    def answer(self, call: Call, parts: tuple[str, ...]) -> Reply | None:
        reply = super().answer(call, parts)
        if reply and call.action and self._has_spec:
            try:
                runpod_spec.check_reply(call, reply)
            except ValueError as error:
                self.violations.append(f"the reply to {call.path}: {error}")
        # This fault breaks the OpenAPI file on purpose, so it follows the check.
        is_list = reply and reply.status == 200 and call.action == "list_pods"
        if reply and is_list and self.faults.strikes(Fault.UNKNOWN_STATE):
            for pod in reply.body["pods"]:
                pod["status"] = UNKNOWN_STATE.upper()
        return reply

    def seconds_to_wait(self, call: Call) -> float:
        return self._window.take(call.time)

    def too_many_requests(self, seconds: float) -> Reply:
        reply = self.error(429, "rate limit exceeded for the minute window")
        reply.headers["Retry-After"] = str(math.ceil(seconds))
        reply.headers["RateLimit-Policy"] = f'"minute";q={CALLS_PER_MINUTE};w=60'
        return reply

    def container_env(self, machine: Machine) -> dict[str, str]:
        return {
            "RUNPOD_POD_ID": machine.id,
            "RUNPOD_API_KEY": machine.key,
            "RUNPOD_DC_ID": DATA_CENTER,
            "RUNPOD_GPU_COUNT": str(machine.order.gpus),
        }

    def search(self, call: Call) -> Reply:
        query = call.query
        if "include" in query and "product" not in query:
            raise ValueError("include=AVAILABILITY requires `product`")
        names = dict.fromkeys(offer.gpu for offer in self.offers)
        return Reply(200, {"gpus": [self._gpu_type(name, query) for name in names]})

    def create(self, call: Call) -> Reply:
        body = call.json()
        env = body.get("env", {})
        if "gpu" not in body or "cpu" in body:
            raise ValueError("this mock has only GPU pods")
        if len(env) > MOST_VARIABLES:
            raise ValueError(f"a pod has at most {MOST_VARIABLES} variables")
        if not self.has_credit:
            return self.error(402, "Your account balance is too low to rent a pod.")
        gpu, cloud = body["gpu"], body.get("cloud", "SECURE")
        count = gpu.get("count", 1)
        offers = self._stock(gpu["id"], cloud, count, gpu.get("minCudaVersion"))
        is_elsewhere = DATA_CENTER not in (body.get("dataCenterIds") or [DATA_CENTER])
        if not offers or is_elsewhere or self.faults.strikes(Fault.OFFER_GONE):
            return self.error(400, NO_CAPACITY)
        # RunPod chooses the host, and the caller has no say in it.
        offer = offers[len(self.machines) % len(offers)]
        command = command_in(body.get("args", "")) or ["sleep", "infinity"]
        disk = body.get("disk", 20)
        order = Order(body["name"], body["image"], command, env, count, disk)
        machine = self._rent(offer, order, self._price(offer.gpu, cloud) * count)
        return Reply(201, pod_of(machine) | {"status": "PROVISIONING", "runtime": None})

    def list_pods(self, call: Call) -> Reply:
        limit = int(call.query.get("limit", 1000))
        if not 0 < limit <= 1000:
            raise ValueError("`limit` is out of range")
        page, cursor = self._page(self._existing(), call.query.get("cursor"), limit)
        pagination = {"nextCursor": cursor, "hasNextPage": cursor is not None}
        return Reply(200, {"pods": list(map(pod_of, page)), "pagination": pagination})

    def show(self, call: Call, pod_id: str) -> Reply:
        return Reply(200, pod_of(self._find(call, pod_id)))

    def act(self, call: Call, pod_id: str) -> Reply:
        machine, action = self._find(call, pod_id), call.json()["action"]
        if action not in pod_of(machine)["actions"]:
            return self.error(409, f"the pod cannot {action} in its state")
        if action == "terminate":
            return self.destroy(call, pod_id)
        machine.halt("stopped")
        if action != "stop":
            self._boot(machine)
        return Reply(200, pod_of(machine))

    def destroy(self, call: Call, pod_id: str) -> Reply:
        self._delete(call, self._find(call, pod_id))
        return Reply(204)

    def stream_logs(self, call: Call, pod_id: str) -> Reply:
        machine = self._find(call, pod_id)
        lines, time = machine.log_lines(), timestamp(machine)
        events = ""
        for line in lines[max(0, len(lines) - int(call.query.get("tail", 100))) :]:
            data = json.dumps({"source": "container", "line": line, "ts": time})
            events += f"id: {time}\ndata: {data}\n\n"
        return Reply(200, events.encode(), "text/event-stream", stays_open=True)

    def _hosts(self, gpu: str, cloud: str) -> list[Offer]:
        return [o for o in self.offers if o.gpu == gpu and cloud_of(o) == cloud]

    def _price(self, gpu: str, cloud: str) -> float:
        """Returns the price of one GPU, which is the same on all hosts of a cloud."""
        return min((o.price_per_gpu for o in self._hosts(gpu, cloud)), default=0)

    def _stock(
        self, gpu_id: str, cloud: str | None, count: int, least_cuda: str | None
    ) -> list[Offer]:
        return [
            offer
            for offer in self._free_offers()
            if GPU_IDS[offer.gpu] == gpu_id
            and cloud in (None, cloud_of(offer))
            and offer.gpus >= count
            and float(offer.cuda) >= float(least_cuda or 0)
        ]

    def _gpu_type(self, name: str, query: dict[str, str]) -> dict[str, Any]:
        hosts = {cloud.lower(): self._hosts(name, cloud) for cloud in CLOUDS}
        row = {
            "id": GPU_IDS[name],
            "name": name,
            "pool": None,
            "manufacturer": "NVIDIA",
            "memory": next(o.gigabytes for o in self.offers if o.gpu == name),
            "secure": bool(hosts["secure"]),
            "community": bool(hosts["community"]),
            "price": {cloud.lower(): self._price(name, cloud) for cloud in CLOUDS},
            "maxCount": {
                cloud: max((offer.gpus for offer in offers), default=0)
                for cloud, offers in hosts.items()
            },
        }
        if "include" not in query:
            return row
        count, cuda = int(query.get("count", 1)), query.get("minCudaVersion")
        stock = self._stock(GPU_IDS[name], query.get("cloud"), count, cuda)
        level = {"availability": ["NONE", "LOW", "MEDIUM", "HIGH"][min(len(stock), 3)]}
        center = {"id": DATA_CENTER, "name": DATA_CENTER} | level
        return row | level | {"dataCenters": [center] if stock else []}


def cloud_of(offer: Offer) -> str:
    return "SECURE" if offer.is_trusted else "COMMUNITY"


def command_in(args: str) -> list[str]:
    """Returns the command that a pod's `args` give it.

    Only a JSON object replaces the image's entry point. Plain text would be passed to
    it, so the result then starts with a program that does not exist.
    """
    lists = json.loads(args) if args.startswith("{") else {"cmd": shlex.split(args)}
    if not lists.keys() <= {"entrypoint", "cmd"}:
        raise ValueError("`args` may hold only `entrypoint` and `cmd`")
    if not any(lists.values()):
        return []
    return [*lists.get("entrypoint", ["the-images-entry-point"]), *lists.get("cmd", [])]


def timestamp(machine: Machine) -> str:
    return f"{datetime.fromtimestamp(machine.created_at, UTC):%Y-%m-%dT%H:%M:%SZ}"


def pod_of(machine: Machine) -> dict[str, Any]:
    """Returns a pod as replies give it, which includes its secrets."""
    order = machine.order
    status = "EXITED" if machine.has_exited() else STATUSES[machine.state]
    actions = {"RUNNING": ["stop", "restart"], "EXITED": ["start"]}.get(status, [])
    return {
        "id": machine.id,
        "name": order.label,
        "status": status,
        "actions": [*actions, "terminate"],
        "image": order.image,
        "args": json.dumps({"entrypoint": order.command[:1], "cmd": order.command[1:]}),
        "disk": int(order.disk),
        "env": order.env,
        "gpu": {"id": GPU_IDS[machine.offer.gpu], "count": order.gpus},
        "cloud": cloud_of(machine.offer),
        "dataCenterId": DATA_CENTER,
        "cudaVersion": machine.offer.cuda,
        "cost": machine.price,
        "runtime": {"uptime": 1, "ports": []} if status == "RUNNING" else None,
        "createdAt": timestamp(machine),
        "startedAt": timestamp(machine) if status == "RUNNING" else None,
        "mounts": {},
        "ports": [],
        "registry": None,
        "template": None,
        "locked": False,
        "ssh": {"proxy": None, "direct": None},
        "globalNetworking": {"enabled": False},
    }


if __name__ == "__main__":
    if not runpod_spec.SPEC_FILE.exists():
        print(f"SKIPPED validation: {runpod_spec.MISSING_SPEC}", file=sys.stderr)
    standalone.run(RunPod, __doc__)
