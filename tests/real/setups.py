"""The two ways in which these tests set a gateway up: by flags, or by a config file."""

from harness.gateway import QUICK_START_FLAGS, Gateway
from harness.testbed import JOINABLE_ENDPOINT


class Pool:
    """A gateway with the endpoint `llm`, to which a test adds workers one by one."""

    def __init__(self, testbed):
        self.testbed = testbed
        self.gateway = testbed.start_gateway(*QUICK_START_FLAGS)
        self.size = 0

    def add_worker(self, engine_url, *sidecar_flags):
        """Puts a sidecar in front of an engine, and waits until the worker is ready."""
        self.testbed.start_sidecar(self.gateway.url, engine_url, *sidecar_flags)
        self.size += 1
        self.gateway.wait_for_workers(self.size)

    def add_simulated_worker(self):
        self.add_worker(self.testbed.start_engine().url)


class ConfiguredGateway(Gateway):
    """A gateway that a test starts, and starts again, on configs of its choice.

    The end of a `with` block stops it by SIGTERM, which it has to obey in time.
    """

    stop_timeout_seconds = 60

    def __init__(self, testbed, first_endpoint=JOINABLE_ENDPOINT):
        super().__init__(testbed, testbed.usher())
        self.testbed = testbed
        self.first_endpoint = first_endpoint
        self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.stop(self.stop_timeout_seconds)

    def configure(self, rest="", top=""):
        """Writes the config. The arguments are those of `Testbed.write_config`."""
        self.testbed.write_config(rest, top, self.first_endpoint)

    def serve(self, rest="", top=""):
        """Starts on a new config. A running gateway is killed first, as in a crash."""
        if self.process:
            self.process.kill()
            self.process.wait()
        self.configure(rest, top)
        self.start()
        self.wait_until_up()
