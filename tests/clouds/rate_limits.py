"""Counts calls against a limit such as ten a minute."""

from collections import deque


class Window:
    """Allows `calls` calls in any `seconds` seconds."""

    def __init__(self, calls: int, seconds: float) -> None:
        self._seconds = seconds
        self._times: deque[float] = deque(maxlen=calls)

    def take(self, now: float) -> float:
        """Counts a call and returns 0, or returns how many seconds too early it is."""
        if len(self._times) == self._times.maxlen:
            early = self._times[0] + self._seconds - now
            if early > 0:
                return early
        self._times.append(now)
        return 0
