"""The soak's check of the books: usage has to equal what clients and engines counted.

Each load has an API key of its own, and `usher load` writes a line for each request. A
completed request is billed exactly, with the counts that its engine gave the client. A
failed one is not billed. One that its client left is billed once at most, by estimate.
"""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.books import Bill, Expected, read_bills
from harness.client import call
from harness.gateway import ENDPOINT, Gateway
from harness.processes import Server
from harness.tables import TargetTable

# The outcomes in `usher load` of a request that its client has left.
LEFT = ("timeout", "cut")
# An estimated prompt may be this many times as long as the simulated engine's count.
PROMPT_ERROR_FACTOR = 2


def work_of(engine: Server) -> Bill:
    """Returns all that a simulated engine has been asked for, and has generated."""
    stats = call(f"{engine.url}/sim/stats")
    return Bill(stats["received"], stats["prompt_tokens"], stats["output_tokens"])


def expect(request: Any, step_ms: float) -> Expected:
    """Returns the bill for one line of `usher load --per-request`."""
    prompt, output = request["input_tokens"], request["output_tokens"]
    if request["outcome"] == "completed":
        return Expected.exactly(Bill(1, prompt, output))
    if request["outcome"] not in LEFT:
        return Expected()
    # usher may take as long again to notice that the client has left.
    most_output = round(2 * request["service_ms"] / step_ms) + 1
    highest = Bill(1, PROMPT_ERROR_FACTOR * prompt, most_output)
    highest += Bill(estimated_tokens=highest.prompt_tokens + most_output)
    # Without any output, the request may never have reached a worker, or have failed.
    lowest = Bill(1, prompt // PROMPT_ERROR_FACTOR, output) if output else Bill()
    return Expected(lowest, highest)


class SoakBooks:
    def __init__(self, folder: Path, step_ms: float) -> None:
        """`step_ms` is the fastest engine's time for each token."""
        self.folder = folder
        self.step_ms = step_ms
        # The files of `usher load --per-request`, by the name of their load's key.
        self.files: dict[str, list[Path]] = defaultdict(list)
        # What sidecars had just served at their kill, and may not have reported.
        self.unreported = Bill()

    def new_file(self, key: str) -> Path:
        self.files[key].append(self.folder / f"{key}-{len(self.files[key])}.jsonl")
        return self.files[key][-1]

    def expected_for(self, key: str) -> Expected:
        lines = [
            line for file in self.files[key] for line in file.read_text().splitlines()
        ]
        return sum(
            (expect(json.loads(line), self.step_ms) for line in lines), Expected()
        )

    def judge(self, gateway: Gateway, engines: list[Server]) -> TargetTable:
        """Prints the books. `engines` are all that have served the first endpoint."""
        table = TargetTable(
            "the books", "requests", "prompt tokens", "output tokens", "compared with"
        )

        def print_row(name: str, bill: Bill, expected: Expected, source: str) -> None:
            counts = bill.requests, bill.prompt_tokens, bill.completion_tokens
            misses = dict.fromkeys(expected.differences(bill), True)
            cells = [f"{count:,}" for count in counts]
            table.print_row(name, *cells, source, misses=misses or {"": False})

        bills = read_bills(gateway)
        total = Expected()
        for key in sorted(bills.keys() | self.files.keys()):
            expected = self.expected_for(key)
            total += expected
            lowest, highest = expected.lowest.requests, expected.highest.requests
            source = f"its clients' {lowest:,} to {highest:,} requests"
            print_row(key, bills[key], self.allow_for_kills(expected), source)
        source = f"the same, less the {self.unreported.requests} that kills may lose"
        print_row(
            "all keys", sum(bills.values(), Bill()), self.allow_for_kills(total), source
        )

        # The engines have also worked for failed requests, and on the tests of resumes.
        work = sum(map(work_of, engines), Bill())
        billed = sum(read_bills(gateway, ENDPOINT).values(), Bill())
        estimates = total.highest.estimated_tokens
        most = replace(
            work,
            prompt_tokens=work.prompt_tokens + estimates,
            estimated_tokens=estimates,
        )
        source = (
            f"its engines' {work.requests:,} requests and"
            f" {work.completion_tokens:,} output tokens"
        )
        print_row(f"endpoint {ENDPOINT}", billed, Expected(Bill(), most), source)
        return table

    def allow_for_kills(self, expected: Expected) -> Expected:
        return replace(expected, lowest=expected.lowest - self.unreported)
