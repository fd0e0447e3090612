"""A new gateway carries on where an old one stopped, on the same store.

The store is the gateway's database, which the config calls `state`. A launch is one
worker that the gateway has ordered, and a group is the config's description of one kind
of such workers.
"""

import json
import signal
import sys
import time

import pytest
import requests
from cryptography import x509

from calls import assert_serves, assert_whole, post_completion, usage_total
from harness.new_fields import with_new_columns, with_new_fields
from harness.ports import free_address, free_port
from harness.programs import REPOSITORY
from harness.testbed import bare_engine_table, simulated_engine_command
from harness.wait import eventually

# The scaler decides about once a second, so a wrong replacement shows within this time.
WATCH_SECONDS = 3


@pytest.fixture(params=["sqlite", "postgres"])
def state(request):
    """The config's `state`, for each kind of store."""
    if request.param == "sqlite":
        return "usher.db"
    return request.getfixturevalue("postgres").new_database()


def stored_data(gateway):
    """Returns the keys, the usage and the authority that a gateway has in its store."""
    jwks = requests.get(f"{gateway.url}/.well-known/jwks.json").json()
    ca_pem = requests.get(f"{gateway.url}/ca.pem").content
    authority = x509.load_pem_x509_certificate(ca_pem)
    return {
        "API keys": with_new_fields(gateway.admin("/api/keys")),
        "usage": with_new_columns(gateway.admin("/api/usage?by=hour")),
        "signing keys": sorted(jwks["keys"], key=lambda key: key["kid"]),
        # Each start signs the certificate anew, so its signature is left out.
        "certificate authority": authority.tbs_certificate_bytes,
    }


def test_a_store_that_the_old_gateway_wrote_opens_whole(testbed, binaries, state):
    engine = testbed.start_engine()
    # The long `ticket_ttl` keeps the first signing key trusted throughout the test.
    tables = f'ticket_ttl = "10m"\n{bare_engine_table(engine.url, "price = 2")}'
    testbed.write_config(tables, top=f'state = "{state}"')
    old = testbed.start_gateway(binary=binaries["old"])
    old.wait_for_workers(1)
    limits = "--endpoint llm --expires 90d --priority 5 --tokens-per-minute 200000"
    limits += " --requests-per-minute 600 --max-concurrent 8 --max-unused-tickets 4"
    kept_secret = old.admin_command("keys", "create", "kept", *limits.split())
    revoked_secret = old.admin_command("keys", "create", "revoked")
    for secret in [kept_secret, revoked_secret]:
        assert_whole(post_completion(old.url, secret))
    old.admin_command("keys", "revoke", "revoked")
    old.admin_command("keys", "rotate-signing-key")
    eventually(lambda: usage_total(old, "requests") == 2)
    eventually(lambda: len(stored_data(old)["signing keys"]) == 2)
    written = stored_data(old)
    assert old.stop() == 0

    new = testbed.start_gateway(binary=binaries["new"])
    assert stored_data(new) == written
    new.wait_for_workers(1)
    assert_whole(post_completion(new.url, kept_secret))
    assert post_completion(new.url, revoked_secret).status_code == 401
    eventually(lambda: usage_total(new, "requests") == 3)
    upgraded = stored_data(new)
    assert new.stop() == 0

    # An operator can still go back.
    old = testbed.start_gateway(binary=binaries["old"])
    assert stored_data(old) == upgraded
    old.wait_for_workers(1)
    assert_whole(post_completion(old.url, kept_secret))


def provider_keys(provider, has_all_keys):
    """Returns a group's keys that belong to its provider."""
    if provider == "process":
        return "gpus = [0, 1, 2]\ngpus_per_worker = 2" if has_all_keys else ""
    hook = [sys.executable, str(REPOSITORY / "config/hook.py")]
    commands = ["start", "stop", "list"]
    lines = []
    if has_all_keys:
        commands += ["suspend", "resume"]
        lines.append('image = "an-image:1"')
    lines += [f"{command} = {json.dumps([*hook, command])}" for command in commands]
    return "\n".join(lines)


def optional_group_keys(gateway_address):
    """Sets the optional group keys that all providers share, bar the worker counts."""
    return f"""
        env = {{ MODEL_NAME = "small", GREETING = 'a "quoted" café' }}
        port = {free_port()}
        sidecar_port = {free_port()}
        slots = 3
        backend = "openai"
        model = "simulated"
        engine_key = "the-engine-key"
        gateway_url = "http://{gateway_address}"
        relay = true
        tls = true
        price = 1.25
        cold_price = 0.05
        speed = 1.5
        start_time = "2s"
        resume_time = "1s"
        start_timeout = "5m"
        call_timeout = "90s"
    """


@pytest.mark.parametrize("has_all_keys", [False, True], ids=["few keys", "all keys"])
@pytest.mark.parametrize("provider", ["process", "hook"])
def test_launched_workers_are_adopted_and_not_replaced(
    testbed, binaries, provider, has_all_keys
):
    """A launch is stored with a hash of its group's definition.

    The new gateway has to compute the same hash, both for keys that are set and for
    keys that are not. Otherwise an upgrade would replace every worker.
    """
    address = free_address()
    config = f"""
        scaling = {{ min_workers = 1, benchmark = false, stop_on_exit = false }}
        [[endpoints.groups]]
        name = "cloud"
        provider = "{provider}"
        command = {simulated_engine_command("--slots", "8")}
        max_workers = 1
        {provider_keys(provider, has_all_keys)}
        {optional_group_keys(address) if has_all_keys else ""}
    """
    testbed.write_config(config)

    def start_gateway(version):
        gateway = testbed.new_gateway(binary=binaries[version], address=address)
        # config/hook.py inherits this variable, and runs its sidecars with that binary.
        gateway.env = {"HOOK_USHER": binaries[version]}
        gateway.start().wait_for_workers(1)
        eventually(gateway.scaling)
        return gateway

    old = start_gateway("old")
    sidecars = testbed.launched_sidecars()
    [launch_id] = sidecars
    assert old.stop() == 0

    new = start_gateway("new")
    assert_serves(new)
    watch_until = time.monotonic() + WATCH_SECONDS
    while time.monotonic() < watch_until:
        [launch] = new.scaling()["launches"]
        assert launch["id"] == launch_id
        assert launch["outdated"] is False
        assert testbed.launched_sidecars() == sidecars
        time.sleep(0.2)
    assert new.worker_values("launch") == [launch_id]
    assert new.scaling()["groups"][0]["launched"] == 0

    # A real change of the definition does replace the worker. This shows that the
    # checks above could have failed, and that the new gateway can stop an old launch.
    testbed.write_config(config.replace('"--slots", "8"', '"--slots", "9"'))
    new.process.send_signal(signal.SIGHUP)
    eventually(lambda: launch_id not in testbed.launched_sidecars())
