"""`python tests/` runs every test."""

import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    raise SystemExit(pytest.main([str(Path(__file__).parent), *sys.argv[1:]]))
