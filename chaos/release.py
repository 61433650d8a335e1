"""The last release, from which a run deploys."""

import io
import subprocess
import tarfile
from pathlib import Path

COMMIT = "1847f0c"
"""That of 0.1.0."""


def unpack_release(folder: Path) -> Path:
    """With the folder first on `PYTHONPATH`, `resilience` is that release."""
    archive = subprocess.run(
        ["git", "archive", COMMIT, "resilience", "pyproject.toml", "README.md"],
        cwd=Path(__file__).parent.parent,
        capture_output=True,
    )
    if archive.returncode:
        raise RuntimeError(f"this needs a clone that has the commit {COMMIT}: {archive.stderr!r}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder
