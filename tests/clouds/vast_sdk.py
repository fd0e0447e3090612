"""Calls methods of Vast.ai's SDK on a mock, in the Python that has the SDK.

The arguments are the mock's URL and a key. Each line of input is the JSON of a method's
name and its keyword arguments, and gets a line with the result or the HTTP error.
"""

import json
import os
import sys

url, key = sys.argv[1:]
if not url.startswith("http://127.0.0.1:"):
    sys.exit("this program calls only a mock on loopback")
# The SDK reads these as it is imported, and would otherwise call the real Vast.ai.
os.environ["VAST_URL"] = url
for variable in ["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"]:
    os.environ[variable] = os.getcwd()

from vastai import VastAI  # noqa: E402

sdk = VastAI(api_key=key, server_url=url, retry=1)
for line in sys.stdin:
    method, arguments = json.loads(line)
    try:
        result = getattr(sdk, method)(**arguments)
    except OSError as error:
        result = {"raised": str(error)}
    print(json.dumps(result), flush=True)
