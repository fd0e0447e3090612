"""A gateway that starts llama.cpp itself."""

import json
import subprocess
from pathlib import Path

import requests
from conftest import KEY, Gateway, eventually, needed_file, needed_program


def engines_of(group):
    found = 0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            is_marked = f"USHER_LAUNCH={group}-".encode() in (process / "environ").read_bytes()
            found += is_marked and (process / "comm").read_text().strip() == "llama-server"
        except OSError:
            pass
    return found


def test_llama_cpp_goes_from_zero_to_two_workers_and_back(tmp_path, load):
    command = [needed_file("LLAMA_SERVER"), "-m", needed_file("SMOLLM2_GGUF"), "--port", "{port}"]
    command += "--offline --no-ui -t 1 -c 2048 -np 2 --cache-ram 0".split()
    with Gateway(tmp_path) as gateway:
        group = f"llama{gateway.listen.rsplit(':', 1)[1]}"
        gateway.serve(f"""
            scaling = {{ idle_after = "3s" }}
            [[endpoints.groups]]
            name = "{group}"
            provider = "process"
            command = {json.dumps(command)}
            max_workers = 2
            price = 1
        """)

        def scaling():
            return gateway.status()["scaling"]

        assert eventually(scaling)["launches"] == []
        target = ["--gateway", gateway.listen, "--endpoint", "llm", "--api-key", KEY]
        stage = load(*target, "--concurrency", 6, "--duration", "30s", "--input-tokens", 16, "--max-tokens", 16)
        assert (stage["failed"], len(stage["workers"]), engines_of(group)) == (0, 2, 2)

        page = requests.get(f"{gateway.admin}/metrics").text
        assert f'usher_spent_dollars_total{{endpoint="llm",group="{group}"}} 0.0' in page
        eventually(lambda: scaling()["launches"] == [])
        assert (engines_of(group), scaling()["groups"][0]["launched"]) == (0, 2)
        subprocess.run([needed_program("promtool"), "check", "metrics"], input=page, text=True, check=True)
