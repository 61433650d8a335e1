"""`resilience init`."""

import os
from pathlib import Path

from resilience.cli.exits import reporting
from resilience.cli.output import AsJson, print_json, printable
from resilience.errors import SetupError

MODULE = "first_job"
NEXT = (
    "resilience worker --local",
    """resilience run deposit '{"account": "ada", "cents": 900}' --wait""",
)


def init(as_json: AsJson = False) -> None:
    """Write a settings.toml and a first job. Nothing is overwritten."""
    from resilience import settings
    from resilience.settings.sources import FILE_VARIABLE

    with reporting(as_json):
        files = {name: _write(name) for name in ("settings.toml", f"{MODULE}.py")}
        settings.configure()  # reads the new file
        worker = settings.current().worker
    advice = None
    if MODULE not in worker.modules:
        # Once they are named, the default modules must exist.
        named = "modules" in worker.model_fields_set
        modules = [
            m for m in worker.modules if named or Path(m).is_dir() or Path(f"{m}.py").exists()
        ]
        listed = ", ".join(f'"{module}"' for module in (*modules, MODULE))
        file = os.environ.get(FILE_VARIABLE) or "settings.toml"
        advice = f"In {file}, under [worker], set: modules = [{listed}]"
    if as_json:
        written = [name for name, is_new in files.items() if is_new]
        kept = [name for name in files if name not in written]
        print_json({"written": written, "kept": kept, "advice": advice, "next": NEXT})
        return
    for name, is_new in files.items():
        print(f"wrote {name}" if is_new else f"kept {name}, which exists")
    if advice:
        print(f"\n{printable(advice)}")
    print(f"\nStart a worker, with a Temporal and a PostgreSQL of its own:\n\n  {NEXT[0]}")
    print(f"\nOnce it has started, in another terminal in this folder:\n\n  {NEXT[1]}")


def _write(name: str) -> bool:
    """False if the name is taken."""
    from importlib.resources import files

    template = (files(__package__) / "templates" / name).read_bytes()
    try:
        with Path(name).open("xb") as file:
            file.write(template)
    except FileExistsError:
        return False
    except OSError as error:
        raise SetupError(f"{name}: can't be written: {error.strerror}") from None
    return True
