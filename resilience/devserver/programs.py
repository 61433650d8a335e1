"""Where the servers' programs are, and the account that runs PostgreSQL, which refuses to be root.

A program that is not on PATH is installed once from conda-forge.
"""

import fcntl
import os
import pwd
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from resilience.devserver.process import open_private
from resilience.errors import SetupError


def temporal_program() -> Path:
    if found := shutil.which("temporal"):
        return Path(found).absolute()
    return _from_conda_forge("temporalio-cli") / "temporal"


def postgres_programs() -> Path:
    """The folder that holds `postgres` and `initdb`."""
    for folder in _postgres_candidates():
        # Client-only packages have pg_config, and some have initdb, but no server.
        if all(postgres_account_reaches(folder / name) for name in ("postgres", "initdb")):
            return folder
    return _from_conda_forge("postgresql")


def _postgres_candidates() -> Iterator[Path]:
    if found := shutil.which("postgres"):
        yield Path(found).resolve().parent
    if pg_config := shutil.which("pg_config"):
        answer = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True)
        if answer.returncode == 0:
            yield Path(answer.stdout.strip())


def _cache() -> Path:
    if is_root():
        # PostgreSQL's account can't read root's home.
        return Path("/var/cache/resilience")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "resilience"


def _from_conda_forge(package: str) -> Path:
    prefix = _cache() / package
    complete = prefix / ".complete"
    if not complete.exists():
        if not find_spec("rattler"):
            raise SetupError(
                f"{package} is not installed. Put its programs on PATH, or install the extra "
                "`local` (workflow-resilience[local]), which fetches them from conda-forge."
            )
        with open_private(make_public_folder(prefix.parent) / f"{package}.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                _install(package, prefix, lock.fileno())
                complete.touch()
    return prefix / "bin"


def _install(package: str, prefix: Path, lock: int) -> None:
    sys.stderr.write(f"Installing {package} from conda-forge into {prefix} (only once)...\n")
    shutil.rmtree(prefix, ignore_errors=True)
    # In a process of its own for the umask's sake: another account may have to read the files.
    installer = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("conda_forge.py"), package, prefix],
        capture_output=True,
        text=True,
        umask=0o022,
        pass_fds=[lock],
    )
    if installer.returncode:
        raise SetupError(
            f"Could not install {package} from conda-forge; check the network, or put its "
            f"programs on PATH. The installer's status was {installer.returncode}.\n"
            f"{installer.stderr.strip()}"
        )


def is_root() -> bool:
    return os.geteuid() == 0


def as_postgres_account() -> dict[str, Any]:
    """The `subprocess` arguments that drop root's rights; none for an ordinary user."""
    if not is_root():
        return {}
    account = _unprivileged_account()
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


def give_to_postgres_account(file: Path | int) -> None:
    if is_root():
        account = _unprivileged_account()
        os.chown(file, account.pw_uid, account.pw_gid)


def postgres_account_reaches(path: Path) -> bool:
    """Whether that account may enter the folder, or run the program, at `path`."""
    test = ["/bin/sh", "-c", 'test -x "$0"', str(path)]
    return subprocess.run(test, cwd="/", **as_postgres_account()).returncode == 0


def make_public_folder(path: Path) -> Path:
    """Make a folder of our own that every account may enter, whatever the umask."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o755)
    except OSError as error:
        raise SetupError(f"Could not create the folder {path}: {error.strerror}.") from error
    return path


def _unprivileged_account() -> pwd.struct_passwd:
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise SetupError(
        "PostgreSQL refuses to run as root, and there is no account named postgres or nobody; "
        "create one, or run this as an ordinary user."
    )
