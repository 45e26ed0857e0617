"""The tests. Their folders mirror those of the package; CONTRIBUTING.md describes the rest."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests" / "stored"  # files that releases wrote, which must keep opening
