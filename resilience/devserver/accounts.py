"""The account that runs PostgreSQL, which refuses to run as root."""

import os
import pwd
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from resilience.errors import SetupError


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
