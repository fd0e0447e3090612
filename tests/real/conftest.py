"""Fixtures for the checks against real engines, clients and services."""

import pytest

from harness.processes import ProcessSet
from installed import start_llama
from setups import ConfiguredGateway, Pool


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
