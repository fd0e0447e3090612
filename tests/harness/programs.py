"""Finds the programs that tests and benchmarks run, and builds or installs some."""

import functools
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
# The binary under test.
USHER = os.path.abspath(os.environ.get("USHER", REPOSITORY / "target/release/usher"))
# The folder in which installed tools are kept between runs, as in .ci/tools.
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
CACHE = Path(os.environ.get("USHER_CI_CACHE", _USER_CACHE / "usher-ci"))


def pypi_program(package: str, version: str) -> str:
    """Returns the path of a package's program, after installing it if it is missing.

    A program that is already there is used whatever its version.
    """
    environment = CACHE / package
    program = environment / "bin" / package
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        pip = environment / "bin/pip"
        subprocess.run([pip, "install", "--quiet", f"{package}=={version}"], check=True)
    return str(program)


@functools.cache
def timed_engine() -> str:
    """Builds benches/timed_engine.rs, an engine of known timing, and returns its path.

    It calls rustc directly, because `cargo build --examples` would build usher again
    with the tests' features.
    """
    CACHE.mkdir(parents=True, exist_ok=True)
    program = str(CACHE / "timed_engine")
    source = "benches/timed_engine.rs"
    command = ["rustc", "-O", "--edition=2024", source, "-o", program]
    subprocess.run(command, cwd=REPOSITORY, check=True)
    return program
