"""Decides when a mock cloud misbehaves."""

import random
from collections import Counter
from enum import StrEnum


class Fault(StrEnum):
    # A create makes its machine, and the caller gets a 502 or a closed connection.
    LOST_REPLY = "lost_reply"
    # A create fails in the same way, and makes no machine.
    LOST_REQUEST = "lost_request"
    # Any call gets a 429, although it kept to the limits.
    RATE_LIMIT = "rate_limit"
    # A new machine is missing from lists for a while.
    LAGGING_LIST = "lagging_list"
    # A page of a list fails with a 500.
    FAILED_PAGE = "failed_page"
    # A page gives each machine a state that no document names.
    UNKNOWN_STATE = "unknown_state"
    # Somebody else has just rented the offer.
    OFFER_GONE = "offer_gone"
    # The machine is rented, and its container never starts.
    BROKEN_HOST = "broken_host"
    # A delete fails with a 500, and the machine stays.
    FAILED_DELETE = "failed_delete"


class Injector:
    """Makes faults strike by chance or on order, and counts those that struck."""

    def __init__(self, seed: int) -> None:
        # The chance of each fault, at each call that it can strike.
        self.chances: dict[Fault, float] = {}
        self.struck: Counter[Fault] = Counter()
        self._ordered: Counter[Fault] = Counter()
        # With a generator each, one fault's draws do not shift those of another.
        self._dice = {fault: random.Random(f"{seed} {fault}") for fault in Fault}

    def order(self, fault: Fault, times: int = 1) -> None:
        """Makes the fault strike the next calls that it can."""
        self._ordered[fault] += times

    def strikes(self, fault: Fault) -> bool:
        if self._ordered[fault]:
            self._ordered[fault] -= 1
        elif self._dice[fault].random() >= self.chances.get(fault, 0):
            return False
        self.struck[fault] += 1
        return True
