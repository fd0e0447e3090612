"""Keeps `vastai` off the internet, and so has to be imported before it.

The older version asks Vast's console for the names of GPUs unless it has them cached.
This module puts an empty cache in the working folder, and makes that the home folder.
"""

import os
from pathlib import Path

for variable in ["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"]:
    os.environ[variable] = str(Path.cwd())
Path("vastai").mkdir(exist_ok=True)
Path("vastai/gpu_names_cache.json").write_text('{"gpu_names": []}')
