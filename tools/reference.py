"""`make reference`: writes the manual's reference from docstrings, and from the commands' help.

In a page, the text after a line `<!-- generated: WHAT -->` is replaced, up to the next comment.
"""

import ast
import importlib
import inspect
import json
import re
import textwrap
import typing
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer

from resilience import cli
from resilience.policy.policy import RetryKeys
from resilience.settings.report import shown

DOCS = Path(__file__).parent.parent / "docs"
REGION = re.compile(r"(<!-- generated: (\w+) ?(.*?) -->\n).*?(?=<!--)", re.DOTALL)


def pages() -> dict[Path, str]:
    """Each page, as it should be."""

    def fill(region: re.Match[str]) -> str:
        marker, kind, words = region.groups()
        return "\n".join([marker, *WRITERS[kind](*words.split()), ""])

    return {page: REGION.sub(fill, page.read_text()) for page in DOCS.glob("*.md")}


def names(*paths: str) -> Iterator[str]:
    """Functions and classes. `Class()` shows its constructor, and `Class:a,b` only those members."""
    for path, colon, only in (path.partition(":") for path in paths):
        thing = find(name := path.removesuffix("()"))
        title = f"resilience.{name}" if "." in name else name
        yield f"### `{title}`\n"
        if not isinstance(thing, type):
            yield f"```text\n{signature(thing)}\n```\n"
        elif name != path:
            yield f"```text\n{signature(thing.__init__, thing.__name__)}\n```\n"  # type: ignore[misc]
        yield f"{inspect.getdoc(thing)}\n"
        if isinstance(thing, type):
            found = {n: row for n, row in members(thing) if not colon or n in only.split(",")}
            yield from table(["member", "description"], found.values())


def errors(*paths: str) -> Iterator[str]:
    def row(error: type[Exception]) -> list[str]:
        public = importlib.import_module("resilience").__all__
        base = next((kind.__name__ for kind in error.__mro__[1:] if kind.__name__ in public), "")
        return [f"`{error.__name__}`", base and f"`{base}`", inspect.getdoc(error) or ""]

    return table(["error", "is a kind of", "description"], (row(find(path)) for path in paths))


def settings(path: str) -> Iterator[str]:
    """The keys of one table."""
    model = find(path)
    defaults, rows = vars(model.model_construct()), []
    for key, _, text in attributes(model):
        default = shown(model.model_fields[key], defaults.get(key))
        rows.append([f"`{key}`", "" if default is None else f"`{json.dumps(default)}`", text])
    return table(["key", "default", "description"], rows)


def commands(command: Any = None, name: str = "resilience") -> Iterator[str]:
    command = command or typer.main.get_command(cli.app)
    for word, each in command.commands.items():
        rows = {_spelling(option): option.help or "" for option in each.params}
        arguments = (spelling for spelling in rows if not spelling.startswith("--"))
        yield f"### `{' '.join([name, word, *arguments])}`\n\n{inspect.cleandoc(each.help)}\n"
        described = ([f"`{spelling}`", text] for spelling, text in rows.items())
        yield from table(["option", "description"], described)
        if hasattr(each, "commands"):
            yield from commands(each, f"{name} {word}")


def _spelling(option: Any) -> str:
    value = option.metavar or option.name.upper()
    if option.param_type_name == "argument":
        return str(value)
    if option.is_flag:
        return str(option.opts[0])
    return f"{option.opts[0]} {value if option.default is None else option.default}"


WRITERS: dict[str, Callable[..., Iterable[str]]] = {
    writer.__name__: writer for writer in (names, errors, settings, commands)
}


def find(path: str) -> Any:
    module, _, name = f"resilience.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def table(header: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    lines = [" | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) for row in rows]
    if lines:
        yield f"| {' | '.join(header)} |\n|{'---|' * len(header)}"
        yield "".join(f"| {line} |\n" for line in lines)


def signature(function: Callable[..., Any], name: str | None = None) -> str:
    """With names and defaults. Options that a TypedDict lists are spelled out."""
    form = inspect.signature(function)
    if "function" in form.parameters and (overloads := typing.get_overloads(function)):
        form = inspect.signature(overloads[-1])  # a decorator's last overload has its options
    words, has_star = [], False
    for parameter in form.parameters.values():
        kind = typing.get_args(parameter.annotation)[:1]
        keys = [*kind[0].__annotations__] if kind and typing.is_typeddict(kind[0]) else []
        if (keys or parameter.kind is parameter.KEYWORD_ONLY) and not has_star:
            words.append("*")
        has_star = has_star or words[-1:] == ["*"] or parameter.kind is parameter.VAR_POSITIONAL
        if keys and set(RetryKeys.__annotations__) <= set(keys):
            words += [f"{key}=..." for key in keys if key not in RetryKeys.__annotations__]
            words.append("**retry_keys")
        elif keys:
            words += [f"{key}=..." for key in keys]
        elif parameter.name not in ("self", "cls"):
            words.append(_parameter(parameter))
    text = f"{name or function.__name__}({', '.join(words)})"
    prefix = "await " if inspect.iscoroutinefunction(function) else ""
    return textwrap.fill(prefix + text, 100, subsequent_indent="    ")


def _parameter(parameter: inspect.Parameter) -> str:
    bare = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
    if parameter.default is parameter.empty:
        return bare
    is_plain = isinstance(parameter.default, str | int | float | tuple | None)
    return f"{bare}={parameter.default!r}".replace("'", '"') if is_plain else f"{bare}=..."


def members(kind: type) -> Iterator[tuple[str, list[str]]]:
    """Those that have a docstring. A member with none is for our own use."""
    for name, annotation, text in attributes(kind):
        if not name.startswith("_"):
            yield name, [f"`{name}: {annotation}`" if annotation else f"`{name}`", text]
    ours = [base for base in kind.__mro__ if base.__module__.startswith("resilience")]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = getattr(kind, name, None)
        if not name.startswith(("_", "model_")) and (text := getattr(member, "__doc__", "")):
            if isinstance(member, property):
                yield name, [f"`{name}`", text]
            elif inspect.isroutine(member):
                yield name, [f"`{signature(getattr(member, '__func__', member))}`", text]


def attributes(kind: type) -> Iterator[tuple[str, str, str]]:
    """The name, annotation and docstring of each attribute in a class's body or constructor."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    for node in ast.walk(tree):
        body = node.body if isinstance(node, ast.ClassDef | ast.FunctionDef) else []
        for statement, after in pairwise(body):
            if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant):
                if isinstance(statement, ast.AnnAssign):
                    target, annotation = statement.target, ast.unparse(statement.annotation)
                elif isinstance(statement, ast.Assign):
                    target, annotation = statement.targets[0], ""  # type: ignore[assignment]
                else:
                    continue
                name = ast.unparse(target).removeprefix("self.")
                yield name, annotation.replace(" | None", " or None"), str(after.value.value)


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
