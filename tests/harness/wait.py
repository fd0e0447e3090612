"""Waits for a condition by polling it."""

import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def eventually(
    condition: Callable[[], Result], timeout: float = 120, interval: float = 0.05
) -> Result:
    """Returns the condition's first true result, or raises TimeoutError.

    An OSError counts as "not yet", since a server that is starting refuses
    connections. Both times are in seconds.
    """
    deadline = time.monotonic() + timeout
    last_error = None
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
            last_error = None
        except OSError as error:
            last_error = error
        time.sleep(interval)
    raise TimeoutError(f"the condition was not met in {timeout} s") from last_error


def seconds_until(
    condition: Callable[[], object], timeout: float = 120, interval: float = 0.002
) -> float:
    """Returns how long the condition took to come true. It polls fast, to be exact."""
    start = time.monotonic()
    eventually(condition, timeout, interval)
    return time.monotonic() - start


def comes_true(
    condition: Callable[[], object], timeout: float, interval: float = 0.05
) -> bool:
    """Returns whether the condition comes true within `timeout` seconds."""
    try:
        eventually(condition, timeout, interval)
    except TimeoutError:
        return False
    return True
