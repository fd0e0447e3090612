"""The command line that runs a mock cloud by itself."""

import argparse
import contextlib
import signal
import tempfile
from pathlib import Path

from injected import Fault
from mock_cloud import ACCOUNT_KEY, MockCloud


def fault_and_chance(text: str) -> tuple[Fault, float]:
    name, chance = text.split("=")
    return Fault(name), float(chance)


def run(kind: type[MockCloud], description: str | None) -> None:
    """Serves until SIGINT or SIGTERM, and prints each call."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=0, help="a port on 127.0.0.1")
    parser.add_argument("--seed", type=int, default=0, help="fixes the faults")
    parser.add_argument(
        "--fault",
        type=fault_and_chance,
        action="append",
        default=[],
        metavar="NAME=CHANCE",
        help=f"such as lost_reply=0.2. The names are {', '.join(Fault)}",
    )
    parser.add_argument("--no-credit", action="store_true", help="empties the balance")
    parser.add_argument("--no-rate-limits", action="store_true", help="allows any pace")
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        kind(Path(folder), options.seed, options.port) as cloud,
    ):
        cloud.faults.chances = dict(options.fault)
        cloud.has_credit = not options.no_credit
        cloud.has_rate_limits = not options.no_rate_limits
        cloud.before_call = lambda call: print(call.method, call.path, flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            print(f'api_url = "{cloud.api_url}"\napi_key = "{ACCOUNT_KEY}"')
            print(f"The machines' files and logs are in {folder}.", flush=True)
            signal.pause()
        print(f"Machines made: {len(cloud.machines)}. Left: {len(cloud.rented())}.")
        print(f"The peak was ${cloud.peak_price:.2f} an hour.")
        for violation in cloud.violations:
            print(f"Malformed: {violation}")
