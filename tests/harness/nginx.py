"""A throwaway nginx, from Debian's package."""

import shutil

from harness.client import connect
from harness.processes import ProcessSet, Server
from harness.wait import eventually

# The path of nginx, or None if it is not installed.
NGINX = shutil.which("nginx")


def start_nginx(owner: ProcessSet, address: str, directives: str) -> Server:
    """Starts nginx with `directives` as its `http` block, which listen on `address`."""
    # By default these folders are under /var, which only root may write.
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    folders = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (owner.folder / "nginx.conf").write_text(f"""
        daemon off;
        master_process off;
        pid nginx.pid;
        events {{}}
        http {{
            access_log off;
            {folders}
            {directives}
        }}
    """)
    command = [NGINX, "-p", owner.folder, "-c", "nginx.conf", "-e", "stderr"]
    server = Server(owner, "nginx", address, command).start()
    eventually(lambda: connect(address)).close()
    return server
