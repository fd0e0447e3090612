"""Gateways behind a real PgBouncer, and through a failover of a real PostgreSQL."""

import subprocess

import pytest

from harness.forwarder import Forwarder
from harness.pgbouncer import PGBOUNCER, PgBouncer
from harness.postgres import Postgres
from harness.programs import USHER
from harness.testbed import bare_engine_table
from harness.wait import eventually


def start_gateways(testbed, state, count, tables=""):
    """Starts gateways at the same moment, and waits until they know of each other."""
    testbed.write_config(tables, top=f'state = "{state}"')
    gateways = [testbed.new_gateway().start() for _ in range(count)]
    for gateway in gateways:
        gateway.wait_until_up()
    eventually(lambda: all(len(gateway.peers()) == count - 1 for gateway in gateways))
    return gateways


def store_error(gateway):
    return gateway.status()["gateway"]["store_error"]


def key_names(gateway):
    return {key["name"] for key in gateway.admin("/api/keys")}


@pytest.mark.skipif(not PGBOUNCER, reason="PgBouncer is not installed")
@pytest.mark.parametrize(
    ("mode", "ignored"),
    [("session", ""), ("transaction", ""), ("transaction", "extra_float_digits")],
)
def test_gateways_share_their_state_through_pgbouncer(testbed, postgres, mode, ignored):
    pooler = testbed.enter_context(PgBouncer(postgres, mode, ignored))
    state = postgres.new_database(through=pooler.address)
    engine = testbed.start_engine()
    gateways = start_gateways(testbed, state, 3, bare_engine_table(engine.url))
    for number, gateway in enumerate(gateways):
        gateway.wait_for_workers(1)
        gateway.admin_command("keys", "create", f"team-{number}")
    first, *others = gateways
    eventually(lambda: {"team-0", "team-1", "team-2"} <= key_names(first))

    def states():
        return [gateway.worker_values("state") for gateway in gateways]

    first.admin_command("drain", "llm-1")
    eventually(lambda: states() == [["draining"]] * 3)
    others[0].admin_command("drain", "--undo", "llm-1")
    eventually(lambda: states() == [["ready"]] * 3)

    flags = ["--requests", 3, "--input-tokens", 4, "--max-tokens", 2]
    testbed.run_load(*first.proxy_flags(), *flags)
    assert first.stop() == 0
    assert sum(row["requests"] for row in others[0].admin("/api/usage")) >= 3

    back = postgres.new_database(through=pooler.address)
    for source, target in [(state, "copy.db"), ("copy.db", back)]:
        copy = [USHER, "state", "copy", "--from", source, "--to", target]
        said = subprocess.check_output(copy, cwd=testbed.folder, text=True)
        assert "api_keys 3" in said
    for gateway in gateways:
        assert "cannot" not in gateway.log.read_text()


def test_after_a_failover_a_gateway_leaves_the_read_only_node(testbed, postgres):
    """The database's address comes to lead elsewhere, as a DNS name would.

    Open connections stay where they are, and the read-only node goes on answering them.
    """
    address = testbed.enter_context(Forwarder(postgres.address))
    state = postgres.new_database(through=address.address)
    [gateway] = start_gateways(testbed, state, 1)
    promoted = testbed.enter_context(Postgres(primary=postgres))
    read_only = testbed.enter_context(Postgres(primary=postgres))
    promoted.promote()

    address.target = read_only.address
    address.cut(reset=False)
    address.restore()
    eventually(lambda: "read-only" in (store_error(gateway) or ""))

    address.target = promoted.address
    eventually(lambda: store_error(gateway) is None, timeout=20)
    gateway.admin_command("keys", "create", "team")
    assert "team" in key_names(gateway)
