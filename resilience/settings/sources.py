"""Where settings come from. Each source becomes a layer: tables of values that nobody has checked."""

import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dotenv import dotenv_values
from dotenv.parser import parse_stream
from pydantic import create_model
from pydantic_settings import BaseSettings, DotEnvSettingsSource, EnvSettingsSource

from resilience.errors import SettingsError
from resilience.settings.tables import TABLES, fold

PREFIX = "RESILIENCE_"
FILE_VARIABLE = "RESILIENCE_SETTINGS"
LOCAL_FOLDER = Path(".resilience")
LOCAL_STACK = "local stack"
MAX_FILE = 4 * 2**20

# What Kubernetes puts into every pod for a Service whose name begins with "resilience".
_SERVICE_VARIABLE = re.compile(
    r"\w+_(service_host|service_port\w*|port_\d+_(tcp|udp|sctp)\w*)=.*|\w+_port=(tcp|udp|sctp)://.*"
)
_UNCHECKED: dict[str, Any] = dict.fromkeys(TABLES, (dict[str, Any], {}))
_Variables = create_model(
    "_Variables",
    __base__=BaseSettings,
    __cls_kwargs__={
        "env_prefix": PREFIX,
        "env_nested_delimiter": "__",
        "env_ignore_empty": True,
        "enable_decoding": False,
        "defer_build": True,
    },
    **_UNCHECKED,
)


@dataclass(frozen=True)
class Layer:
    """The settings from one source, such as a file or the environment."""

    origin: str
    tables: Mapping[str, Any]
    shared: bool = False
    """Whether tables that aren't ours may be here."""
    variables: bool = False
    """Whether its keys are spelled as environment variables."""

    def holds(self, path: tuple[str, ...]) -> bool:
        node: Any = self.tables
        for key in map(fold, path) if self.variables else path:
            if not isinstance(node, Mapping) or key not in node:
                return False
            node = node[key]
        return True

    def format_key(self, path: tuple[str, ...]) -> str:
        """A key as its author wrote it."""
        if self.variables:
            return PREFIX + "__".join(map(fold, path)).upper()
        return f"[{'.'.join(path[:-1])}] {path[-1]}" if path[1:] else f"[{path[0]}]"


def read_layers() -> list[Layer]:
    """Every source, from the weakest to the strongest."""
    dotenv = _dotenv(Path(".env"))
    named = os.environ.get(FILE_VARIABLE) or dotenv.env_vars.get(FILE_VARIABLE.lower())
    path = Path(named).expanduser() if named else Path("settings.toml")
    return [
        *([_toml(path)] if named or path.exists() else []),
        _variables(".env", dotenv),
        *_local_stack(LOCAL_FOLDER / "stack.json"),
        _variables("environment", EnvSettingsSource(_Variables)),
    ]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if path.stat().st_size > MAX_FILE:
            raise SettingsError(f"{path}: is larger than {MAX_FILE >> 20} MiB")
        yield
    except OSError as error:
        raise SettingsError(f"{path}: can't be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise SettingsError(f"{path}: is nested too deeply") from None


def _toml(path: Path) -> Layer:
    with _reading(path):
        text = path.read_text(encoding="utf-8-sig")
        try:
            tables = tomllib.loads(text)
        except ValueError as error:
            raise SettingsError(f"{path}: is not valid TOML: {error}{_hint(text, error)}") from None
    if isinstance(ours := tables.get("resilience"), dict):
        return Layer(str(path), ours)
    return Layer(str(path), tables, shared=True)


def _hint(text: str, error: ValueError) -> str:
    """What is likely wrong with the line. The line itself may hold a secret, so it isn't shown."""
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1 if number else -1]
    if odd := next((character for character in line if not character.isascii()), None):
        return f"; the line has a {unicodedata.name(odd, 'control character').lower()}"
    return '; text and durations need quotes, as in "30s"' if "=" in line else ""


def _dotenv(path: Path) -> EnvSettingsSource:
    if path.is_file():
        with _reading(path), path.open(encoding="utf-8-sig") as file:
            # dotenv skips a line that it can't read, and one of ours must not vanish.
            for line in parse_stream(file):
                text = line.original.string.strip()
                if line.value is None and PREFIX in text.upper() and (line.error or line.key):
                    number = line.original.line + line.original.string.split(text)[0].count("\n")
                    raise SettingsError(f"{path}: line {number} should look like NAME=value")
    return DotEnvSettingsSource(_Variables, path, "utf-8-sig", dotenv_filtering="only_existing")


def dotenv_variable(name: str) -> str | None:
    return dotenv_values(".env", encoding="utf-8-sig").get(name)


def _variables(origin: str, source: EnvSettingsSource) -> Layer:
    """`RESILIENCE_RETRY__JITTER=0` is `[retry] jitter = "0"`. An empty variable is an unset one."""
    prefix = PREFIX.lower()
    names = {
        name[len(prefix) :].split("__")[0]
        for name, value in source.env_vars.items()
        if name.startswith(prefix) and not _SERVICE_VARIABLE.fullmatch(f"{name}={value}")
    }
    strays = dict.fromkeys(names - TABLES.keys() - {"settings"}, "")
    return Layer(origin, strays | source(), shared=True, variables=True)


def _local_stack(path: Path) -> Iterator[Layer]:
    """The addresses of a `--local` stack, for as long as its owner keeps this file locked."""
    if not path.is_file():
        return
    import fcntl

    with _reading(path), path.open(encoding="utf-8") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            yield local_layer(json.loads(file.read() or "{}"))


def local_layer(addresses: Mapping[str, Any]) -> Layer:
    temporal = {"namespace": "default", **addresses.get("temporal", {})}
    return Layer(LOCAL_STACK, {**addresses, "temporal": temporal})
