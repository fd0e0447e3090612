"""Writes the config of a gateway that rents its workers from a mock cloud."""

import json
import os

from harness import client
from harness.gateway import API_KEY, ENDPOINT, Gateway
from harness.programs import USHER
from harness.testbed import Testbed
from mock_cloud import ACCOUNT_KEY, MockCloud

IMAGE = "vllm/vllm-openai:latest"
# The most that a group pays for a machine, in dollars an hour.
HIGHEST_PRICE = 0.50
# The machines run on this host, so the engine is the binary under test.
ENGINE = [USHER, "engine", "--listen", "127.0.0.1:{port}"]
# With these, a pool that has no requests shrinks to its minimum within seconds.
QUICK_TO_SHRINK = {"scale_down_after": "2s", "idle_after": "2s", "drain_timeout": "5s"}


def toml_keys(keys: dict[str, object]) -> str:
    """Returns a line of TOML for each key whose value is not None."""

    def text(value: object) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(toml_keys(value).split("\n")) + "}"
        return json.dumps(value, ensure_ascii=False)

    return "\n".join(f"{key} = {text(v)}" for key, v in keys.items() if v is not None)


def group_table(cloud: MockCloud, **changes: object) -> str:
    """Returns a group that rents a trusted RTX 4090, with `changes` to its keys.

    Unless the mock has its rate limits, the group hardly pauses between calls.
    """
    keys: dict[str, object] = {
        "name": "rented",
        "provider": cloud.name,
        "api_url": cloud.api_url,
        "api_key": ACCOUNT_KEY,
        "call_gap": None if cloud.has_rate_limits else "50ms",
        "list_lag": f"{cloud.lag_seconds + 1}s",
        "call_timeout": "30s",
        "gpu": "RTX 4090",
        "cuda": "12.8",
        "image": IMAGE,
        # The "image" has this host's C library.
        "glibc": str(os.confstr("CS_GNU_LIBC_VERSION")).split()[1],
        "arch": os.uname().machine,
        "command": ENGINE,
        "price": HIGHEST_PRICE,
        "max_workers": 4,
    }
    return f"[[endpoints.groups]]\n{toml_keys(keys | changes)}\n"


def write_config(
    testbed: Testbed, groups: str, top: str = "", **scaling: object
) -> None:
    """Writes a config with these tables of groups, and these keys for its scaling."""
    keys = toml_keys({"benchmark": False, **scaling})
    testbed.write_config(f"[endpoints.scaling]\n{keys}\n{groups}", top)


def complete(gateway: Gateway, tokens: int = 5) -> int:
    """Sends a request through the proxy, and returns how many tokens it got."""
    body = {"model": ENDPOINT, "prompt": "Hello", "max_tokens": tokens}
    reply = client.call(f"{gateway.url}/v1/completions", body, API_KEY)
    return int(reply["usage"]["completion_tokens"])
