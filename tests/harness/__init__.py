"""Starts usher and the servers around it, for every Python test and benchmark.

    from harness.testbed import Testbed

    with Testbed() as testbed:
        testbed.write_config()
        gateway = testbed.start_gateway()
        engine = testbed.start_engine()
        testbed.start_sidecar(gateway.url, engine.url)
        gateway.wait_for_workers(1)
        print(testbed.run_load(*gateway.ticket_flags(), "--requests", 10))

Leaving the `with` block ends every process that was started in it. The package needs
Linux and the standard library, and everything that it starts listens on loopback, or in
a network namespace of its own.
"""

import signal

# SIGTERM raises KeyboardInterrupt, so that a stopped script still ends its processes.
signal.signal(signal.SIGTERM, signal.default_int_handler)
