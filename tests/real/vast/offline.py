"""Imported before `vastai`, whose older version asks Vast's console for GPU names unless it has them cached."""

import os
from pathlib import Path

os.environ["XDG_CACHE_HOME"] = os.environ["XDG_CONFIG_HOME"] = os.environ["HOME"] = str(Path.cwd())
Path("vastai").mkdir(exist_ok=True)
Path("vastai/gpu_names_cache.json").write_text('{"gpu_names": []}')
