#!/usr/bin/env python3
"""A mock of Vast.ai's API on loopback, whose instances are local processes.

It takes the requests that Vast.ai's SDK sends to search, create, list, stop, start and
destroy, and to read logs. It refuses other shapes. A create really runs its command,
as this user and outside any container.
"""

import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))

import standalone
import vast_requests
from calls import Call, Reply
from injected import Fault
from machines import Machine, Offer, Order
from mock_cloud import ACCOUNT_KEY, UNKNOWN_STATE, MockCloud, Refusal
from rate_limits import Window
from vast_requests import check_fields, matches, require

# Dollars for each GB and month. An offer's price includes the disk that is asked for.
STORAGE_COST = 0.144
HOURS_PER_MONTH = 720
# The calls that each action allows in so many seconds, by Vast.ai's OpenAPI file.
RATE_LIMITS = {
    "search": (10, 60),
    "create": (1, 4.5),
    "destroy": (1, 3),
    "list_instances": (1, 1),
    "set_state": (1, 1),
}
ERROR_CODES = {403: "forbidden", 404: "not_found", 422: "invalid_args"}
OCI_ERROR = (
    "Error response from daemon: failed to create task for container: "
    "OCI runtime create failed: could not apply required modification"
)


def failure(status: int, code: str, message: str) -> Reply:
    return Reply(status, {"success": False, "error": code, "msg": message})


class Vast(MockCloud):
    name = "vast"
    routes = {
        r"POST /api/v0/bundles/": "search",
        r"PUT /api/v0/asks/(\d+)/": "create",
        r"GET /api/v1/instances/": "list_instances",
        r"GET /api/v0/instances/(\d+)/": "show",
        r"PUT /api/v0/instances/(\d+)/": "set_state",
        r"DELETE /api/v0/instances/(\d+)/": "destroy",
        r"PUT /api/v0/instances/request_logs/(\d+)/": "request_logs",
        r"GET /uploads/(\d+)\.log": "download_logs",
    }

    def __init__(self, folder: Path, seed: int = 0, port: int = 0) -> None:
        super().__init__(folder, seed, port)
        # This is what is left of the daily quota.
        self.searches_left = 10_000
        self._windows = {name: Window(*RATE_LIMITS[name]) for name in RATE_LIMITS}
        self._uploads: list[bytes] = []
        self._polled_uploads: set[str] = set()

    def error(self, status: int, detail: str) -> Reply:
        if status >= 500:
            return Reply(status, f"<h1>{detail}</h1>".encode(), "text/html")
        # Vast.ai has no status of its own for a malformed body.
        return failure(400 if status == 422 else status, ERROR_CODES[status], detail)

    def admit(self, call: Call) -> None:
        if call.action == "download_logs":
            require(call.key is None, "a key was sent to the logs' storage")
        elif self._owner_of(call.key):
            if call.action in ("search", "create", "list_instances"):
                raise Refusal(self.error(403, "access denied"))
        elif call.key != ACCOUNT_KEY:
            # A missing instance and a lost offer have this status too.
            raise Refusal(failure(404, "auth_error", "Invalid user key"))

    def seconds_to_wait(self, call: Call) -> float:
        # The SDK asks for a list's later pages without any pause.
        if call.action not in self._windows or "after_token" in call.query:
            return 0
        return self._windows[call.action].take(call.time)

    def too_many_requests(self, seconds: float) -> Reply:
        return Reply(429, b"API requests too frequent", "text/plain")

    def container_env(self, machine: Machine) -> dict[str, str]:
        return {
            "CONTAINER_ID": machine.id,
            "CONTAINER_API_KEY": machine.key,
            "VAST_CONTAINERLABEL": f"C.{machine.id}",
            "GPU_COUNT": str(machine.offer.gpus),
            "PUBLIC_IPADDR": "127.0.0.1",
        }

    def search(self, call: Call) -> Reply:
        body = call.json()
        filters = vast_requests.check_search(body)
        if self.searches_left <= 0:
            return failure(429, "search_quota_exceeded", "Daily search quota exceeded")
        self.searches_left -= 1
        disk = body.get("allocated_storage", 8)
        rows = [offer_row(offer, disk) for offer in self._free_offers()]
        rows = [row for row in rows if matches(row, filters)]
        for field, direction in reversed(body.get("order", [])):
            require(all(field in row for row in rows), f"`{field}` is not a field")
            rows.sort(key=lambda row: row[field], reverse=direction == "desc")
        return Reply(200, {"offers": rows[: body.get("limit", 64)]})

    def create(self, call: Call, offer_id: str) -> Reply:
        body = call.json()
        vast_requests.check_create(body)
        if not self.has_credit:
            return failure(400, "insufficient_credit", "Your account lacks credit")
        offers = [each for each in self._free_offers() if each.id == int(offer_id)]
        if not offers:
            return failure(404, "no_such_ask", f"Offer {offer_id} is not available")
        if self.faults.strikes(Fault.OFFER_GONE):
            # Sometimes only the message has the code.
            return failure(410, "invalid_args", "error 410/3907: no_such_ask")

        [offer] = offers
        entry_point = [body["onstart"]] if body.get("onstart") else []
        # A key such as "-p 80:80" is an option for Docker, and not a variable.
        env = {key: text for key, text in body.get("env", {}).items() if key[0] != "-"}
        order = Order(
            label=body.get("label") or "",
            image=body["image"],
            command=entry_point + body.get("args", []) or ["sleep", "infinity"],
            env=env,
            gpus=offer.gpus,
            disk=body.get("disk", 8),
        )
        row, bid = offer_row(offer, order.disk), body.get("price")
        price = row["dph_total"] if bid is None else bid + row["storage_total_cost"]
        machine = self._rent(offer, order, price)
        contract = {"new_contract": int(machine.id)}
        if bid is not None and bid < row["min_bid"]:
            # The create fails, and yet it leaves an instance behind.
            machine.halt("stopped")
            return Reply(200, {"success": False, **contract})
        return Reply(200, {"success": True, "instance_api_key": machine.key} | contract)

    def list_instances(self, call: Call) -> Reply:
        query = vast_requests.check_list(call.query)
        filters = query.get("select_filters", {})
        found = [each for each in self._existing() if matches(row_of(each), filters)]
        limit = query.get("limit", vast_requests.PAGE_ROWS)
        page, token = self._page(found, query.get("after_token"), limit)
        rows = [row_of(machine) for machine in page]
        if rows and self.faults.strikes(Fault.UNKNOWN_STATE):
            rows = [row | {"actual_status": UNKNOWN_STATE} for row in rows]
        if (columns := query.get("select_cols", ["*"])) != ["*"]:
            rows = [{name: row.get(name) for name in columns} for row in rows]
        counts = {"instances_found": len(rows), "total_instances": len(found)}
        body = {"success": True, "instances": rows, "next_token": token}
        return Reply(200, body | counts)

    def show(self, call: Call, instance_id: str) -> Reply:
        if all(machine.id != instance_id for machine in self._existing()):
            return Reply(200, {"instances": None})
        return Reply(200, {"instances": row_of(self._find(call, instance_id))})

    def set_state(self, call: Call, instance_id: str) -> Reply:
        body = call.json()
        require(body in ({"state": "stopped"}, {"state": "running"}), "bad `state`")
        machine = self._find(call, instance_id)
        if body["state"] == "stopped":
            machine.halt("stopped")
        elif machine.state == "stopped":
            self._boot(machine)
        return Reply(200, {"success": True})

    def destroy(self, call: Call, instance_id: str) -> Reply:
        # The SDK sends an empty object, and Vast.ai's OpenAPI file has no body.
        require(not call.body or call.json() == {}, "a destroy has no fields")
        self._delete(call, self._find(call, instance_id))
        return Reply(200, {"success": True})

    def request_logs(self, call: Call, instance_id: str) -> Reply:
        body = call.json()
        check_fields(body, vast_requests.LOG_FIELDS)
        lines = self._find(call, instance_id).log_lines()
        tail = lines[-int(body.get("tail", 1000)) :]
        self._uploads.append("".join(f"{line}\n" for line in tail).encode())
        url = f"{self.url}/uploads/{len(self._uploads) - 1}.log"
        return Reply(200, {"success": True, "result_url": url})

    def download_logs(self, call: Call, number: str) -> Reply:
        # The host uploads the file in its own time, so the first try is too early.
        if number not in self._polled_uploads or int(number) >= len(self._uploads):
            self._polled_uploads.add(number)
            return Reply(403, b"<Error><Code>AccessDenied</Code></Error>", "text/xml")
        return Reply(200, self._uploads[int(number)], "text/plain")


def offer_row(offer: Offer, disk: float) -> dict[str, Any]:
    base_price = offer.price_per_gpu * offer.gpus
    storage_price = STORAGE_COST * disk / HOURS_PER_MONTH
    return {
        "id": offer.id,
        "machine_id": offer.host,
        "host_id": offer.host,
        "gpu_name": offer.gpu,
        "gpu_arch": "nvidia",
        "num_gpus": offer.gpus,
        # Cards report a little less than their nominal size, in MB.
        "gpu_ram": offer.gigabytes * 1024 - 12,
        "gpu_total_ram": (offer.gigabytes * 1024 - 12) * offer.gpus,
        "cuda_max_good": float(offer.cuda),
        "cpu_arch": "amd64",
        "cpu_ram": 64_000,
        "dph_base": base_price,
        "dph_total": base_price + storage_price,
        "min_bid": base_price / 2,
        "storage_cost": STORAGE_COST,
        "storage_total_cost": storage_price,
        "inet_down": 900.0,
        "inet_down_cost": 0.004,
        "inet_up": 700.0,
        "inet_up_cost": 0.004,
        "disk_space": 500.0,
        "direct_port_count": 12,
        "static_ip": False,
        "duration": 90 * 86400.0,
        "geolocation": "Sweden, SE",
        "reliability": 0.995 if offer.is_trusted else 0.8,
        "verified": offer.is_trusted,
        "verification": "verified" if offer.is_trusted else "unverified",
        "datacenter": offer.is_trusted,
        "external": False,
        "rentable": True,
        "rented": False,
        # Vast.ai's own ranking does not put the cheapest first.
        "score": base_price * 100,
    }


def row_of(machine: Machine) -> dict[str, Any]:
    """Returns an instance as lists give it, which includes its secrets."""
    state = "exited" if machine.has_exited() else machine.state
    intended = "stopped" if state == "stopped" else "running"
    return offer_row(machine.offer, machine.order.disk) | {
        "id": int(machine.id),
        "label": machine.order.label or None,
        "actual_status": {"broken": "created", "stopped": "exited"}.get(state, state),
        "intended_status": intended,
        "cur_state": intended,
        "status_msg": OCI_ERROR if state == "broken" else None,
        "dph_total": machine.price,
        "image_uuid": machine.order.image,
        "image_args": machine.order.command[1:],
        "extra_env": [list(pair) for pair in machine.order.env.items()],
        "jupyter_token": f"jupyter-secret-{machine.id}",
        "public_ipaddr": "127.0.0.1\n",
        "start_date": machine.created_at,
    }


if __name__ == "__main__":
    standalone.run(Vast, __doc__)
