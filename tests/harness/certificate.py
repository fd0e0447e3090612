"""A TLS certificate for 127.0.0.1 from a throwaway authority, made with openssl."""

import subprocess
from pathlib import Path


class Certificate:
    """The paths of three PEM files: `cert`, its `key`, and the `authority` to trust."""

    def __init__(self, folder: Path) -> None:
        self.authority = folder / "authority.pem"
        self.cert = folder / "cert.pem"
        self.key = folder / "key.pem"
        new = "openssl req -x509 -days 1 -nodes -newkey ec"
        new += " -pkeyopt ec_paramgen_curve:P-256"
        for flags in [
            "-subj /CN=authority -keyout authority-key.pem -out authority.pem",
            "-subj /CN=127.0.0.1 -keyout key.pem -out cert.pem"
            " -CA authority.pem -CAkey authority-key.pem"
            " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        ]:
            command = f"{new} {flags}".split()
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
