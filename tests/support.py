"""Where the reference material is."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ["SHARDLENS_SHARED"]) if os.environ.get("SHARDLENS_SHARED") else None
NO_SHARED = "set SHARDLENS_SHARED to the folder of reference configs and engine records"
needs_shared = pytest.mark.skipif(SHARED is None, reason=NO_SHARED)
