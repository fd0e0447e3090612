"""Vast.ai's client of 2023, test_LLM.py, works unchanged in all its modes.

The client exits with 0 whatever happens, so the test has to read its output.
"""

import itertools
import re
import subprocess
import sys
from pathlib import Path

from harness.gateway import API_KEY
from installed import needed_file

QUESTION = "What is the capital of France?"


def test_all_eight_modes_get_text(pool, llamas):
    client = needed_file("OUTSIDE_DATA", "clients", "test_LLM.py")
    # Without --use_auth, the client sends this token in place of a ticket.
    fixed_token = re.search(r'"token": "(\w+)"', Path(client).read_text())[1]
    for engine in llamas:
        pool.add_worker(
            engine, "--backend", "openai-chat", "--static-token", fixed_token
        )

    command = [sys.executable, client, API_KEY, "llm", QUESTION, "1"]
    # Without --server_address the client would call a public host.
    command += ["--server_address", pool.gateway.url]
    runs = []
    for auth, stream, backend in itertools.product(
        ["", "--use_auth"], ["", "--generate_stream"], ["TGI", "OOBA"]
    ):
        flags = f"{auth} {stream} --backend {backend}".split()
        runs.append(
            subprocess.Popen(command + flags, stdout=subprocess.PIPE, text=True)
        )
    outputs = [run.communicate(timeout=600)[0] for run in runs]

    for run, output in zip(runs, outputs, strict=True):
        assert run.returncode == 0, output
        assert "Failed" not in output
        assert "decoding error" not in output
        if "--generate_stream" in run.args:
            text = output.split("/generate_stream\n")[-1]
        else:
            text = re.search(r'"generated_text":"(.*?)","details"', output)[1]
        assert text.strip(), output
        # The client's OOBA requests ask for sampling, so their answer may be any text.
        if "TGI" in run.args:
            assert "Paris" in text, output
    assert len(runs) == 8
