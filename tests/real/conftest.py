"""Fixtures for the checks against real engines, clients and services."""

import pytest

from harness.processes import ProcessSet
from installed import start_llama
from setups import ConfiguredGateway, Pool

# The tests in these files mostly wait for timers, so .ci/run runs several at once. Any
# other file runs alone, which suits llama.cpp, Chromium, fuzzing and heavy load.
PARALLEL_FILES = {
    "test_books.py",
    "test_gateways.py",
    "test_handover.py",
    "test_monitoring_files.py",
    "test_postgres.py",
    "test_prometheus.py",
    "test_pyjwt.py",
    "test_spans.py",
    "test_tunnels.py",
}
# These tests of those files still run alone.
SERIAL_TESTS = {
    # It sends thousands of requests as fast as it can.
    "test_an_outage_that_overflows_the_journal_loses_nothing",
    # It allows a save to be only a little late.
    "test_a_killed_gateway_loses_only_what_ended_since_its_last_save",
    # A worker that is short of CPU would look slow, and get less than its share.
    "test_keys_hold_everywhere_and_load_is_even",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "parallel: may run beside other such tests")


def pytest_itemcollected(item):
    if item.path.name in PARALLEL_FILES and item.originalname not in SERIAL_TESTS:
        item.add_marker("parallel")


@pytest.fixture
def pool(testbed):
    """A running gateway, which has no workers yet."""
    return Pool(testbed)


@pytest.fixture
def gateway(testbed):
    """A gateway that the test starts with `serve`, on a config of its choice."""
    with ConfiguredGateway(testbed) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def llamas(tmp_path_factory):
    """The URLs of two llama.cpp servers that all tests share."""
    with ProcessSet(tmp_path_factory.mktemp("llama")) as processes:
        yield [start_llama(processes).url for _ in range(2)]
