"""Keeps a drill's processes away from every database but its own."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from dotenv import dotenv_values
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import Conninfo

from resilience import settings

_URL = re.compile(r"\s*(postgres(?:ql)?(?:\+\w+)?)://")
_KEYWORDS = re.compile(r"(\w+\s*=\S*\s+)*(host|hostaddr|dbname|service)\s*=")


def redirected_environment(url: str, address: str) -> dict[str, str]:
    """This process's environment, with whatever named a server now naming `url` or `address`."""
    libpq = {o.envvar.decode(): o.keyword.decode() for o in Conninfo.get_defaults() if o.envvar}
    ours = {key: str(value) for key, value in conninfo_to_dict(url).items()}
    temporal = {settings.current().temporal.address, os.environ.get("TEMPORAL_ADDRESS")}
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in libpq and not name.startswith(("TEMPORAL_", "OTEL_EXPORTER_"))
    }
    # A variable that is set already wins over the one that the application loads from `.env`.
    dotenv = dotenv_values(".env", encoding="utf-8-sig") if Path(".env").is_file() else {}
    for name, value in [*dotenv.items(), *environment.items()]:
        if scheme := _URL.match(value or ""):
            environment[name] = scheme[1] + url.removeprefix("postgresql").partition("?")[0]
        elif _KEYWORDS.match(value or ""):
            environment[name] = make_conninfo(url)
        elif value and value in temporal:
            environment[name] = address
    if "PGHOSTADDR" in dotenv:
        ours["hostaddr"] = ours["host"]
    return environment | {
        **{name: ours[keyword] for name, keyword in libpq.items() if keyword in ours},
        "RESILIENCE_POSTGRES__URL": url,
        "RESILIENCE_TEMPORAL__ADDRESS": address,
        "RESILIENCE_SCHEDULES__ENABLED": "false",  # only the job under drill may run
        "TEMPORAL_ADDRESS": address,
    }


@contextmanager
def pointed_at(url: str, address: str) -> Iterator[None]:
    """For the length of the block, this process's settings and variables name these servers."""
    before = dict(os.environ)
    _replace_environment(redirected_environment(url, address))
    settings.use_local_stack({"postgres": {"url": url}, "temporal": {"address": address}})
    try:
        yield
    finally:
        _replace_environment(before)
        settings.use_local_stack({})


def fenced_environment(url: str, address: str) -> dict[str, str]:
    """For a process that runs users' code, whose drivers then refuse any other server."""
    environment = redirected_environment(url, address)
    paths = [str(Path(__file__).with_name("fence")), environment.get("PYTHONPATH")]
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _replace_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
