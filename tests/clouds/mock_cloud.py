"""What the mocks of Vast.ai and RunPod share: an account, its machines and the faults.

A mock keeps the truth that tests check: which machines exist, the most that they ever
cost together, every call, and each call that the real cloud would call malformed.
"""

import contextlib
import itertools
import re
import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Self

from calls import Call, Reply, serving
from injected import Fault, Injector
from machines import MARKET, Machine, Offer, Order

ACCOUNT_KEY = "the-cloud-account-key-5f1c9a"
# The state that lists give when Fault.UNKNOWN_STATE strikes.
UNKNOWN_STATE = "migrating"


class Refusal(Exception):
    """Ends a call early with this reply."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


class MockCloud(contextlib.ExitStack, ABC):
    """A cloud that serves within a `with` block, and kills its machines at the end."""

    # The cloud's name as a provider in usher's config.
    name: ClassVar[str]
    # The action for each "METHOD path", which is a regular expression. An action is a
    # method that takes the call and the expression's groups.
    routes: ClassVar[dict[str, str]]
    # The part of `api_url` that follows the address.
    base_path: ClassVar[str] = ""

    def __init__(self, folder: Path, seed: int = 0, port: int = 0) -> None:
        super().__init__()
        self.folder = folder
        self.faults = Injector(seed)
        self.offers = list(MARKET)
        self.has_credit = True
        self.has_rate_limits = True
        self.broken_hosts: set[int] = set()
        self.page_size = 25
        self.lag_seconds = 3.0
        # Each call goes through this first, on its own thread, so it may block.
        self.before_call: Callable[[Call], object] = lambda call: None

        # These are all the machines that were ever made, in order.
        self.machines: list[Machine] = []
        # The account's owner rented these by other means, and they must be left alone.
        self.bystanders: list[Machine] = []
        self.peak_price = 0.0
        self.calls: list[Call] = []
        # Each entry says how a call or a reply broke the cloud's contract.
        self.violations: list[str] = []
        # Each call that passed a rate limit is here, with how many seconds too early.
        self.hasty_calls: list[tuple[str, float]] = []

        self._port = port
        self._numbers = itertools.count(7001)
        self._boots_are_held = False
        self._is_closed = False
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        self.callback(self._halt_all)
        self.url = self.enter_context(serving(self._serve, self._port))
        self.api_url = self.url + self.base_path
        return self

    def rented(self) -> list[Machine]:
        """Returns the machines that exist now, apart from the bystanders."""
        return [machine for machine in self.machines if machine.state != "deleted"]

    def calls_to(self, action: str) -> list[Call]:
        return [call for call in self.calls if call.action == action]

    def add_bystanders(self, count: int) -> None:
        """Adds machines that come first in lists, and so push others to later pages."""
        for _ in range(count):
            order = Order("a notebook", "jupyter/base-notebook", [], {})
            machine = self._new_machine(Offer(0, 0, "RTX 3060", 0.1), order, 0.1)
            machine.state = "running"
            self.bystanders.append(machine)

    def hold_boots(self) -> None:
        """Keeps new machines loading their image, until `release_boots`."""
        self._boots_are_held = True

    def release_boots(self) -> None:
        with self._lock:
            self._boots_are_held = False
            for machine in self.machines:
                if machine.state == "loading":
                    self._boot(machine)

    @abstractmethod
    def error(self, status: int, detail: str) -> Reply:
        """Returns an error in the cloud's shape."""

    @abstractmethod
    def admit(self, call: Call) -> None:
        """Raises Refusal for a wrong key, and ValueError for a malformed call."""

    @abstractmethod
    def seconds_to_wait(self, call: Call) -> float:
        """Returns how early the call is. One that is not counts against the limits."""

    @abstractmethod
    def too_many_requests(self, seconds: float) -> Reply: ...

    @abstractmethod
    def container_env(self, machine: Machine) -> dict[str, str]:
        """Returns the variables that the cloud adds to a container's environment."""

    def answer(self, call: Call, parts: tuple[str, ...]) -> Reply | None:
        """Returns the reply to a call whose path had these variable parts."""
        try:
            if not call.action:
                raise ValueError("there is no such route")
            self.admit(call)
            self._check_rate(call)
            if call.action == "create" and self.faults.strikes(Fault.LOST_REQUEST):
                return self._lost_reply(Fault.LOST_REQUEST)
            reply: Reply = getattr(self, call.action)(call, *parts)
            if call.action == "create" and self.faults.strikes(Fault.LOST_REPLY):
                return self._lost_reply(Fault.LOST_REPLY)
            return reply
        except Refusal as refusal:
            return refusal.reply
        except ValueError as error:
            self.violations.append(f"{call.method} {call.path}: {error}")
            return self.error(422 if call.action else 404, str(error))

    def _serve(self, call: Call) -> Reply | None:
        parts: tuple[str, ...] = ()
        for pattern, action in self.routes.items():
            if match := re.fullmatch(pattern, f"{call.method} {call.path}"):
                call.action, parts = action, match.groups()
        self.before_call(call)
        with self._lock:
            if self._is_closed:
                return None
            self.calls.append(call)
            try:
                return self.answer(call, parts)
            except Exception as error:
                # The caller sees only a lost reply, which a test might not notice.
                self.violations.append(f"the mock failed at {call.path}: {error!r}")
                raise

    def _check_rate(self, call: Call) -> None:
        if self.faults.strikes(Fault.RATE_LIMIT):
            raise Refusal(self.too_many_requests(1))
        # A machine's own key has limits of its own, which nothing here comes near.
        is_limited = self.has_rate_limits and call.key == ACCOUNT_KEY
        if is_limited and (seconds := self.seconds_to_wait(call)) > 0:
            self.hasty_calls.append((call.action, seconds))
            raise Refusal(self.too_many_requests(seconds))

    def _lost_reply(self, fault: Fault) -> Reply | None:
        """Alternates between a closed connection and a proxy's error."""
        return None if self.faults.struck[fault] % 2 else self.error(502, "Bad Gateway")

    def _owner_of(self, key: str | None) -> Machine | None:
        """Returns the machine whose own key this is."""
        return next((each for each in self.rented() if each.key == key), None)

    def _existing(self) -> list[Machine]:
        everything = self.bystanders + self.machines
        return [machine for machine in everything if machine.state != "deleted"]

    def _find(self, call: Call, machine_id: str) -> Machine:
        """Returns the machine, if it exists and the call's key opens it."""
        for machine in self._existing():
            if machine.id == machine_id:
                if call.key not in (ACCOUNT_KEY, machine.key):
                    raise Refusal(self.error(403, "access denied"))
                return machine
        raise Refusal(self.error(404, "resource not found"))

    def _free_offers(self) -> list[Offer]:
        taken = {machine.offer for machine in self.rented()}
        return [offer for offer in self.offers if offer not in taken]

    def _new_machine(self, offer: Offer, order: Order, price: float) -> Machine:
        machine_id = str(next(self._numbers))
        folder = self.folder / f"{self.name}-{machine_id}"
        return Machine(machine_id, offer, order, price, folder)

    def _rent(self, offer: Offer, order: Order, price: float) -> Machine:
        machine = self._new_machine(offer, order, price)
        if self.faults.strikes(Fault.LAGGING_LIST):
            machine.listed_at = time.time() + self.lag_seconds
        self.machines.append(machine)
        total = sum(each.price for each in self.rented())
        self.peak_price = max(self.peak_price, total)
        if offer.host in self.broken_hosts or self.faults.strikes(Fault.BROKEN_HOST):
            machine.state = "broken"
        elif not self._boots_are_held:
            self._boot(machine)
        return machine

    def _boot(self, machine: Machine) -> None:
        machine.boot(self.container_env(machine))

    def _delete(self, call: Call, machine: Machine) -> None:
        if self.faults.strikes(Fault.FAILED_DELETE):
            raise Refusal(self.error(500, "Internal Server Error"))
        machine.deleted_by = "account" if call.key == ACCOUNT_KEY else "itself"
        machine.halt("deleted")

    def _page(
        self, machines: list[Machine], token: str | None, limit: int
    ) -> tuple[list[Machine], str | None]:
        """Returns the page that follows `token`, and the next token if there is one."""
        if self.faults.strikes(Fault.FAILED_PAGE):
            raise Refusal(self.error(500, "Internal Server Error"))
        # As a real token may, this one has characters that a URL has to escape.
        last_id = int(token.removeprefix("a+b/c=&")) if token is not None else 0
        listed = [each for each in machines if each.listed_at <= time.time()]
        listed.sort(key=lambda machine: int(machine.id))
        rest = [machine for machine in listed if int(machine.id) > last_id]
        page = rest[: min(limit, self.page_size)]
        return page, f"a+b/c=&{page[-1].id}" if len(rest) > len(page) else None

    def _halt_all(self) -> None:
        with self._lock:
            self._is_closed = True
            for machine in self.rented():
                machine.halt("stopped")
                shutil.rmtree(machine.disk, ignore_errors=True)
