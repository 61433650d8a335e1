"""Any text gives a value or a clear error. Cron has its own, in `schedules/`."""

import math
from contextlib import suppress

from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from resilience import InvalidInput, SettingsError
from resilience._internal.durations import seconds
from resilience.attempts.templates import KeyTemplate
from resilience.settings import Settings
from resilience.settings.report import describe_delays, entries, policies
from resilience.settings.sources import Layer, read_layers
from resilience.settings.tables import TABLES

in_one_folder = hypothesis_settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=14).map("".join)


@given(
    made_of(
        "1", "0.5", "99999999999", "ms", "m", " h", "P", "T", "D", ":", "00", ".", ",", "-", "e"
    )
)
def test_durations(text):
    try:
        assert math.isfinite(seconds(text))
    except ValueError as error:
        assert "should be a duration" in str(error)


@given(made_of("{", "}", "a", "b", ".", ":", "!r", "[0]", "order", "{a}", "{a.b}"))
def test_key_templates(text):
    with suppress(ValueError, InvalidInput):
        assert "{a" not in KeyTemplate(text, "order").render({"a": {"b": 1}})


@given(st.text(), st.text())
def test_a_value_is_never_read_as_a_template(first, second):
    key = KeyTemplate("{a}|{b}", "order").render({"a": first, "b": second})
    assert key == f"{first}|{second}"


KEYS = sorted(
    {key for table in TABLES.values() for key in table.model_fields}
    | {"steps", "job", "cron", "env"}
)
SCALARS = (
    st.booleans()
    | st.integers()
    | st.floats()
    | st.times()
    | st.dates()
    | st.sampled_from(["", "5s", "a b", "[", "json:"])
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2)
    ),
    max_leaves=6,
)


def use(settings):
    with suppress(SettingsError):
        settings.check_all()
        assert list(entries(settings))
        assert all(map(describe_delays, policies(settings).values()))


@given(st.lists(st.dictionaries(st.sampled_from(sorted(TABLES)), VALUES, max_size=2), max_size=2))
def test_settings_of_any_shape(layers):
    use(Settings([Layer("file", tables, variables=bool(n)) for n, tables in enumerate(layers)]))


@in_one_folder
@given(
    toml=made_of(
        "[retry]", "\n", "\r", "jitter", " = ", "0.5", '"', "[", "]", "{", "#", "9" * 5000
    ),
    dotenv=made_of(
        "RESILIENCE_", "RETRY", "__", "JOBS", "JITTER", "=", "0", "\n", '"', "${", "export "
    ),
)
def test_files_of_any_text(tmp_path, toml, dotenv):
    for name, other, text in (("settings.toml", ".env", toml), (".env", "settings.toml", dotenv)):
        (tmp_path / name).write_text(text, errors="surrogatepass")
        (tmp_path / other).unlink(missing_ok=True)
        with suppress(SettingsError):
            use(Settings(read_layers()))
