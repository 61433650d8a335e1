import json

import pytest

from resilience import SettingsError, configure, settings


def test_each_source_beats_the_one_before(project, monkeypatch):
    project.write("settings.toml", "[retry]\nmax_retries=1\njitter=0.1\nmultiplier=3\nmax_delay=9")
    project.write(
        ".env",
        "RESILIENCE_RETRY__MAX_RETRIES=2\nRESILIENCE_RETRY__JITTER=0.2\nRESILIENCE_RETRY__MULTIPLIER=4",
    )
    monkeypatch.setenv("RESILIENCE_RETRY__MAX_RETRIES", "3")
    monkeypatch.setenv("RESILIENCE_RETRY__JITTER", "0.3")
    configure(retry={"max_retries": 4})
    retry = settings.current().retry
    assert (retry.max_retries, retry.jitter, retry.multiplier, retry.max_delay) == (4, 0.3, 4, 9)


@pytest.mark.parametrize(
    "value", ["KeyError, json:JSONDecodeError", '["KeyError", "json.JSONDecodeError"]']
)
def test_lists_in_the_environment(monkeypatch, value):
    monkeypatch.setenv("RESILIENCE_RETRY__RETRY_ON", value)
    assert settings.current().retry.retry_on == (KeyError, json.JSONDecodeError)


def test_files_as_windows_saves_them(tmp_path):
    (tmp_path / "settings.toml").write_bytes(b"\xef\xbb\xbf[retry]\r\nmax_retries = 2\r\n")
    (tmp_path / ".env").write_bytes(b'\xef\xbb\xbfexport RESILIENCE_RETRY__JITTER = "0"\r\n')
    assert (settings.current().retry.max_retries, settings.current().retry.jitter) == (2, 0)


def test_the_file_can_be_the_applications_own(project, monkeypatch):
    project.write("app.toml", "[retry]\ntheirs = 1\n[resilience.retry]\nmax_retries = 2")
    monkeypatch.setenv("RESILIENCE_SETTINGS", "app.toml")
    settings.current().check_all()
    assert settings.current().retry.max_retries == 2


def test_a_program_answers_only_for_the_tables_that_it_uses(project):
    project.write("settings.toml", "[worker]\nthreads = 4\n[mail]\nhost = 'x'")
    assert settings.current().retry.max_retries == 5


def test_a_refused_configure_changes_nothing():
    configure(retry={"max_retries": 1})
    with pytest.raises(SettingsError, match="did you mean retry"):
        configure(retyr={})
    assert settings.current().retry.max_retries == 1


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (
            "settings.toml",
            "[retry]\nmax_retrys = 3",
            "settings.toml: [retry] max_retrys is not a setting; did you mean max_retries?",
        ),
        (
            "settings.toml",
            "[retry.jobs.a]\nmax_delay = 'soon'",
            "[retry.jobs.a] max_delay should be",
        ),
        ("settings.toml", "[retry]\nmax_retries = true", "max_retries should be a number"),
        ("settings.toml", "[retry]\nstrategy = 'linaer'", "did you mean linear?"),
        ("settings.toml", "[retry]\nfilter = 'no.such:f'", "can't be imported"),
        ("settings.toml", "[retry]\nretry_on = ['json:loads']", "is not an exception class"),
        ("settings.toml", "[retry]\ninitial_delay = 9\nmax_delay = 1", "raise max_delay"),
        ("settings.toml", "[retry]\nmax_delay = 30s", "(at line 2"),
        ("settings.toml", "[Retry]\njitter = 0", "[Retry] is not a table; did you mean retry?"),
        ("settings.toml", "[retry]\njitter =\xa00", "the line has a no-break space"),
        ("settings.toml", "retry = 3", "[retry] should be a table"),
        ("settings.toml", "max_retries = 3", "write [retry] max_retries"),
        ("settings.toml", "[postgres]\nurl = 'mysql://a:hunter2@h'", "[postgres] url should look"),
        (".env", "RESILIENCE_RETRY__JITTER=x", ".env: RESILIENCE_RETRY__JITTER should be"),
        (".env", "RESILIENCE_RETRY_JITTER=0", "should be RESILIENCE_RETRY__JITTER"),
        (".env", "A=1\n\nRESILIENCE_RETRY__JITTER: 0", "line 3 should look like NAME=value"),
        (".env", "RESILIENCE_SETTINGS=gone.toml", "gone.toml: can't be read"),
    ],
)
def test_a_wrong_setting_is_explained(project, file, text, message):
    project.write(file, text)
    with pytest.raises(SettingsError) as raised:
        settings.current().check_all()
    assert message in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_config_shows_values_sources_and_delays(project):
    project.write(
        "settings.toml", "[retry]\nmax_retries = 2\n[postgres]\nurl='postgres://a:hunter2@h'"
    )
    project.environment["RESILIENCE_RETRY__JITTER"] = "0"
    lines = {" ".join(line.split()) for line in project.run("config").stdout.splitlines()}
    assert lines >= {
        "max_retries = 2 # settings.toml",
        "jitter = 0.0 # environment",
        'max_delay = "30s" # default',
        'url = "***" # settings.toml',
        "[retry] 500ms, 1s",
    }


@pytest.mark.parametrize("command", ["config", "worker"])
def test_a_wrong_setting_stops_a_command_without_a_traceback(project, command):
    project.write("settings.toml", "[temporal]\nadress = 'x:1'")
    result = project.run(command)
    assert result.returncode == 2
    assert (
        result.stderr
        == "settings.toml: [temporal] adress is not a setting; did you mean address?\n"
    )
