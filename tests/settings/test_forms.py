"""Settings as applications and platforms already have them."""

import pytest

from resilience import Cron, Policy, SettingsError, configure, settings
from resilience.postgres.connecting import parameters


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql+psycopg2://app:p%40ss@db/shop", {"password": "p@ss", "host": "db"}),
        (
            "postgres+asyncpg://db/shop?ssl=require&prepared_statement_cache_size=0",
            {"sslmode": "require"},
        ),
        (
            "postgresql://app:a b@db?options=-c+search_path=x",
            {"options": "-c search_path=x", "password": "a b"},
        ),
        ("postgresql://app@/shop?host=a:1&host=b:2", {"host": "a,b", "port": "1,2"}),
        ("postgresql+psycopg:///shop?host=/run/postgresql", {"host": "/run/postgresql"}),
        ("postgresql://[::1]:1,b/shop?user=ann@example.com", {"user": "ann@example.com"}),
    ],
)
def test_sqlalchemys_urls_are_read(url, expected):
    configure(postgres={"url": url})
    for form in (url, settings.current().postgres.url.get_secret_value()):
        assert parameters(form).items() >= expected.items()


@pytest.mark.parametrize("password", ["p@Zq7", "Zq7/x", "123/Zq7", "p@Zq7/x", "Zq7/x?y"])
def test_a_password_that_libpq_would_misread_is_refused_unseen(password):
    url = f"postgresql://app:{password}@db/shop"
    for read in (lambda: configure(postgres={"url": url}), lambda: parameters(url)):
        with pytest.raises(SettingsError, match="write @ as %40") as raised:
            read()
        assert "Zq7" not in str(raised.value)


def test_libpqs_variables_win_over_our_defaults(monkeypatch):
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "30")
    monkeypatch.setenv("PGHOST", "a,b")
    given = parameters("postgresql:///shop")
    assert ("connect_timeout" in given, given["target_session_attrs"]) == (False, "read-write")


@pytest.mark.parametrize("service", ["RESILIENCE", "RESILIENCE_API", "RESILIENCE_WORKER_HEALTH"])
def test_a_kubernetes_services_variables_are_not_ours(monkeypatch, service):
    for suffix, value in {
        "SERVICE_HOST": "127.0.0.1",
        "SERVICE_PORT_HTTP": "80",
        "PORT": "tcp://127.0.0.1:80",
        "PORT_80_TCP_PROTO": "tcp",
    }.items():
        monkeypatch.setenv(f"{service}_{suffix}", value)
    settings.read_again().check_all()
    monkeypatch.setenv("RESILIENCE_WORKER_HEALTH_PORT", "9464")
    with pytest.raises(SettingsError, match="RESILIENCE_WORKER__HEALTH_PORT"):
        settings.read_again().check_all()


@pytest.mark.parametrize(
    ("table", "arguments", "delays"),
    [
        ({"initial_delay": "5m"}, {}, [300, 300]),
        ({"max_delay": "30s"}, {"initial_delay": "5m"}, [300, 300]),
        ({"max_delay": "1h"}, {"initial_delay": "5m"}, [300, 3600]),
        ({"initial_delay": "5m"}, {"initial_delay": 1}, [1, 30]),
        ({"initial_delay": "5m"}, {"max_delay": 10}, [10, 10]),
    ],
)
def test_only_a_stronger_max_delay_shortens_an_initial_delay(table, arguments, delays):
    configure(retry=table)
    policy = settings.current().retry.for_job("any", Policy(**arguments))
    assert [policy.nominal_delay(retry) for retry in (1, 20)] == delays


@pytest.mark.parametrize("text", ["15 21 L * *", "0 9 15W * *", "0 9 * * 5#2", "0 9 * * 5L"])
def test_quartzs_letters_in_five_fields_point_to_six(text):
    with pytest.raises(ValueError, match="six fields"):
        Cron(text)
