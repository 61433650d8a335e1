"""A script that installs a package from conda-forge: `conda_forge.py PACKAGE PREFIX`."""

import asyncio
import os
import sys
from pathlib import Path

lazy import rattler


async def install(package: str, prefix: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(
        records, prefix, cache_dir=prefix.parent / "packages", show_progress=False
    )


if __name__ == "__main__":
    try:
        asyncio.run(install(sys.argv[1], Path(sys.argv[2])))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
    os._exit(0)  # rattler's threads sometimes abort an interpreter that shuts down normally
