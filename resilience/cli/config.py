"""`resilience config`."""

from resilience.cli.output import AsJson, print_rows, printable


def config(as_json: AsJson = False) -> None:
    """Show each setting, where it came from, and the delays that result."""
    import json

    from resilience import settings
    from resilience.settings.report import describe_delays, entries, policies

    current = settings.current()
    current.check_all()
    for name, schedule in current.schedules.named.items():
        if schedule.triggers:
            from resilience.schedules.triggers import checked_trigger

            checked_trigger(name, schedule)
    delays = {name: describe_delays(policy) for name, policy in policies(current).items()}
    if as_json:
        values = {
            ".".join(e.path): {"value": e.value, "source": e.source} for e in entries(current)
        }
        print(json.dumps({"settings": values, "delays": delays}, indent=2))
        return
    rows, table = [], None
    for entry in entries(current):
        if table != (table := ".".join(entry.path[:-1])):
            rows += [("", ""), (f"[{table}]", "")]
        value = "(not set)" if entry.value is None else json.dumps(entry.value, ensure_ascii=False)
        rows.append((f"{entry.path[-1]} = {value}", f"# {entry.source}"))
    print_rows(rows[1:])
    print("\nDelays before each retry:")
    for name, text in delays.items():
        print(printable(f"  [{name}] {text}"))
