"""Vast.ai's 2023 test_LLM.py, unchanged. It exits with 0 whatever happens, so its output is what counts."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

from conftest import KEY, needed_file


def test_all_eight_modes_get_text(pool, llamas):
    client = needed_file("OUTSIDE_DATA", "clients", "test_LLM.py")
    fixed_token = re.search(r'"token": "(\w+)"', Path(client).read_text())[1]
    for engine in llamas:
        pool.add_worker(engine, "--backend", "openai-chat", "--static-token", fixed_token)

    # Without --server_address it would call a public host.
    command = [sys.executable, client, KEY, "llm", "What is the capital of France?", "1", "--server_address", pool.url]
    modes = itertools.product([[], ["--use_auth"]], [[], ["--generate_stream"]], ["TGI", "OOBA"])
    runs = [
        subprocess.Popen([*command, *auth, *stream, "--backend", backend], stdout=subprocess.PIPE, text=True)
        for auth, stream, backend in modes
    ]
    outputs = [run.communicate(timeout=600)[0] for run in runs]
    for run, output in zip(runs, outputs, strict=True):
        assert run.returncode == 0 and "Failed" not in output and "decoding error" not in output, output
        # An OOBA body is sampled, so its words may be any.
        if "--generate_stream" in run.args:
            text = output.split("/generate_stream\n")[-1]
        else:
            text = re.search(r'"generated_text":"(.*?)","details"', output)[1]
        assert ("Paris" if "TGI" in run.args else "") in text and text.strip(), output
    assert len(runs) == 8
