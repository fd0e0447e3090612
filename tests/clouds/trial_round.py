"""One round of the trial: a gateway and a mock cloud, under kills and faults."""

import contextlib
import http.client
import random
import signal
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from calls import Call
from harness.gateway import Gateway
from harness.testbed import Testbed
from harness.wait import comes_true
from injected import Fault
from mock_cloud import MockCloud
from renting import (
    ENGINE,
    HIGHEST_PRICE,
    QUICK_TO_SHRINK,
    complete,
    group_table,
    write_config,
)

# This pays for two machines and for no third, although the highest demand wants more.
BUDGET = 0.90
CLIENTS = 8
# A round starts with all the clients, and then changes their number this often.
CHANGES_OF_DEMAND = 3
# A slow engine with one slot is soon full, and takes little CPU.
SLOW_ENGINE = [*ENGINE, "--slots", "1", "--step", "100ms"]
FAULT_CHANCES = {
    Fault.LOST_REPLY: 0.2,
    Fault.LOST_REQUEST: 0.05,
    Fault.RATE_LIMIT: 0.1,
    Fault.LAGGING_LIST: 0.4,
    Fault.FAILED_PAGE: 0.1,
    Fault.UNKNOWN_STATE: 0.1,
    Fault.OFFER_GONE: 0.1,
    Fault.BROKEN_HOST: 0.05,
    Fault.FAILED_DELETE: 0.1,
}
# The chance that the gateway is killed while it waits for the reply to such a call.
KILL_CHANCES = {"create": 0.25, "destroy": 0.1}
# This allows for a start that is in doubt, several failed calls and a busy machine.
PATIENCE_SECONDS = 240


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    # These show that the round tested something: kills, faults, machines and answers.
    counts: Counter[str] = field(default_factory=Counter)
    peak_price: float = 0


def run_round(kind: type[MockCloud], seed: int, folder: Path) -> Outcome:
    outcome = Outcome()
    with kind(folder, seed) as cloud, Testbed(folder) as testbed:
        cloud.has_rate_limits = False
        cloud.faults.chances = FAULT_CHANCES
        # The gateway's machines come after these, on a list's second and third pages.
        cloud.page_size = 2
        cloud.add_bystanders(2)
        group = group_table(cloud, command=SLOW_ENGINE, max_workers=6)
        write_config(testbed, group, max_price_per_hour=BUDGET, **QUICK_TO_SHRINK)
        try:
            Round(cloud, testbed.new_gateway(), seed, outcome.counts).play()
        except (AssertionError, OSError, RuntimeError) as error:
            outcome.problems.append(str(error))

        outcome.problems += cloud.violations
        if cloud.peak_price > BUDGET:
            outcome.problems.append(
                f"the machines cost ${cloud.peak_price:.2f} an hour"
            )
        if any(machine.state != "running" for machine in cloud.bystanders):
            outcome.problems.append("somebody else's machine was touched")
        outcome.peak_price = cloud.peak_price
        is_spent = cloud.peak_price + HIGHEST_PRICE > BUDGET
        outcome.counts["rounds in which the budget had no room left"] += is_spent
        outcome.counts.update(
            f"machines deleted by {machine.deleted_by}" for machine in cloud.machines
        )
        outcome.counts.update(map(str, cloud.faults.struck.elements()))
    return outcome


class Round:
    def __init__(
        self, cloud: MockCloud, gateway: Gateway, seed: int, counts: Counter[str]
    ) -> None:
        self._cloud = cloud
        self._gateway = gateway
        self._dice = random.Random(seed)
        self._counts = counts
        # The clients whose numbers are below this one send requests.
        self._demand = CLIENTS
        self._is_over = threading.Event()

    def play(self) -> None:
        """Raises AssertionError if the pool fails to serve, or leaves an orphan."""
        self._cloud.before_call = self._maybe_kill_during
        self._gateway.start()
        for number in range(CLIENTS):
            threading.Thread(target=self._send, args=[number], daemon=True).start()
        try:
            self._vary_demand()
        finally:
            self._is_over.set()
        self._check_nothing_is_left()

    def _vary_demand(self) -> None:
        has_served = comes_true(
            lambda: self._revive() and self._counts["answers"], PATIENCE_SECONDS, 0.2
        )
        assert has_served, "no request was ever answered"
        for _ in range(CHANGES_OF_DEMAND):
            end = time.monotonic() + self._dice.uniform(1, 6)
            while time.monotonic() < end:
                self._revive()
                time.sleep(0.2)
            if self._dice.random() < 0.5:
                self._kill("at a random moment")
            self._demand = self._dice.choice([0, 1, CLIENTS])

    def _check_nothing_is_left(self) -> None:
        """Waits until the gateway has forgotten every launch. The faults go on."""
        gateway, cloud = self._gateway, self._cloud

        def has_no_launches() -> bool:
            self._revive()
            # A gateway that has only just started may not have read its state yet.
            scaling = gateway.scaling()
            is_idle = scaling and scaling["reason"] and scaling["wanted"] == 0
            return bool(is_idle and not scaling["launches"])

        is_empty = comes_true(has_no_launches, PATIENCE_SECONDS, 0.5)
        # A create that a dead gateway sent may still be on its way.
        time.sleep(1)
        left = [f"{machine.id} ({machine.order.label})" for machine in cloud.rented()]
        assert is_empty, f"the pool never emptied, and these are rented: {left}"
        assert not left, f"the gateway has forgotten {left}"

    def _send(self, number: int) -> None:
        while not self._is_over.wait(0.3):
            # Requests fail while the gateway is dead, and the trial is not about those.
            with contextlib.suppress(OSError, http.client.HTTPException):
                if number < self._demand:
                    complete(self._gateway, tokens=10)
                    self._counts["answers"] += 1

    def _maybe_kill_during(self, call: Call) -> None:
        chance = KILL_CHANCES.get(call.action)
        if chance and self._dice.random() < chance:
            self._kill(f"during a {call.action}")
            # The cloud may carry the call out after the next gateway has started.
            time.sleep(self._dice.uniform(0, 1))

    def _kill(self, moment: str) -> None:
        if self._gateway.process.poll() is None:
            self._counts[f"kills {moment}"] += 1
            self._gateway.process.kill()

    def _revive(self) -> bool:
        """Starts the gateway again if it has been killed, and returns True."""
        status = self._gateway.process.poll()
        if status is not None:
            assert status == -signal.SIGKILL, f"the gateway exited with status {status}"
            self._gateway.start()
        return True
