from dataclasses import dataclass

import psycopg
import pydantic
import pytest
from google.protobuf.field_mask_pb2 import FieldMask

from resilience.telemetry.failure import Redacted
from resilience.telemetry.redaction import redact


@pytest.mark.parametrize(
    ("text", "safe"),
    {
        "to postgresql://app:p@ss/w0rd@db:5432/x now": "to postgresql://app:***@db:5432/x now",
        "redis://:hunter2@cache": "redis://:***@cache",
        "for url 'https://h/v1?key=abc&user=ann'": "for url 'https://h/v1?***'",
        "host=db password='two words' user=app": "host=db password=*** user=app",
        "{'api_key': 'abc'}": "{'api_key': ***}",
        "Authorization: Basic YTpi": "Authorization: Basic ***",
        "sent Bearer ey.J0": "sent Bearer ***",
        "red\x1b[31m\nforged line": "red\\x1b[31m forged line",
        "password authentication failed": "password authentication failed",
    }.items(),
)
def test_credentials_and_control_characters(text, safe):
    assert redact(text) == safe


def test_arguments_are_found_at_any_depth():
    @dataclass
    class Card:
        number: int
        pin: pydantic.SecretStr

    class Order(pydantic.BaseModel):
        email: str
        cards: list[Card]

    order = Order(email="ann@example.com", cards=[Card(4111, pydantic.SecretStr("a\nb'c"))])
    text = "ann@example.com paid by 4111 with " + repr("a\nb'c") + " on port 41112"
    assert redact(text, ((), {"order": order})) == '*** paid by *** with "***" on port 41112'


def test_a_long_argument_is_hidden_when_cut_short():
    argument = "".join(f"{n:x}" for n in range(50_000))
    assert redact(f"bad: {argument}", [argument]) == "bad: ***"


def test_rows_that_postgres_quotes_are_dropped(sql):
    sql("CREATE TABLE t (email text UNIQUE)")
    with pytest.raises(psycopg.errors.UniqueViolation) as raised:
        sql("INSERT INTO t VALUES ('ann@example.com'), ('ann@example.com')")
    assert Redacted.of(raised.value).message == (
        'duplicate key value violates unique constraint "t_email_key"'
    )


def test_hiding_an_argument_uncovers_no_secret():
    assert redact("password=hunter2, Bearer abc123", ["password", "Bearer"]) == "***=***, *** ***"


def test_slots_keys_and_protobuf_are_searched():
    class Card:
        __slots__ = ("number",)

    card = Card()
    card.number = "4111-1111"
    arguments = [card, {"ann@example.com": 1, "paid": 2}, FieldMask(paths=["order-77"])]
    assert redact("ann@example.com paid order-77 by 4111-1111", arguments) == "*** paid *** by ***"
