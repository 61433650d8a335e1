import html
import ipaddress
import json
import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated
from urllib.parse import quote

import psycopg
import pydantic
import pytest
from google.protobuf.field_mask_pb2 import FieldMask

from resilience import InvalidInput
from resilience.jobs.definition import Job
from resilience.jobs.runtime.inputs import read_input
from resilience.telemetry.arguments import MAX_VALUES
from resilience.telemetry.redaction import Redacted, redact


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
        "['psql', '--password', 'Zq7']": "['psql', '--password', ***]",
        '{\\"token\\": \\"Zq7\\"}': '{\\"token\\": ***}',
        "password=ab,Zq7 user=a": "password=*** user=a",
        "token=Zq7,user=a": "token=***,user=a",
        "Cookie: id=Zq7; b=c": "Cookie: ***",
        "invalid token: expired": "invalid token: expired",
        'invalid input syntax for type date: "Zq7"': 'invalid input syntax for type date: "***"',
        "failed: Error('null\\nDETAIL: Zq7')": "failed: Error('null",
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


@pytest.mark.parametrize(
    "show", [json.dumps, ascii, quote, html.escape, str.upper, str.split, lambda v: v.encode()]
)
def test_an_argument_is_hidden_however_it_is_spelled(show):
    name = "Jürgen O'Zq7marker"
    assert not re.search("(?i)rgen|zq7", redact(f"refused {show(name)}", [name]))


@pytest.mark.parametrize(
    "value",
    [
        pydantic.HttpUrl("https://hooks.invalid/Zq7"),
        ipaddress.ip_address("192.0.2.77"),
        datetime(2027, 1, 2, 3, 4),
        timedelta(days=4711),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_that_are_not_strings_are_hidden(value):
    assert redact(f"at {value}", [value]) == "at ***"


WORDS = ["orders", "relation", "does", "exist", "syntax", "column", "violates", "hunter2", 503]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("TABLE orders", 'relation "***" does not exist'),
        ("SELECT 'hunter2'::int", 'invalid input syntax for type integer: "***"'),
        ("DO $$ BEGIN RAISE 'bad %', 'syntax'; END $$", "bad ***"),
        (
            "CREATE TABLE orders (n int NOT NULL); INSERT INTO orders VALUES (NULL)",
            'null value in column "n" of relation "orders" violates not-null constraint',
        ),
    ],
)
def test_postgres_keeps_its_own_words(sql, query, message):
    with pytest.raises(psycopg.Error) as raised:
        sql(query)
    error = raised.value.with_traceback(None)
    assert Redacted.of(error, WORDS).message == message


def test_a_name_that_the_code_spells_out_is_kept(sql):
    def read():
        sql("SELECT * FROM orders")

    with pytest.raises(psycopg.Error) as raised:
        read()
    assert Redacted.of(raised.value, WORDS).message == 'relation "orders" does not exist'


@pytest.mark.parametrize("text", ["HTTP 503", "error '503 Service Unavailable'", "Error code: 503"])
def test_a_status_is_kept_and_an_id_is_not(text):
    assert redact(f"{text}, id 503", WORDS) == f"{text}, id ***"


def test_a_huge_argument_is_not_walked_and_not_shown():
    class Rows(list):
        visited = 0

        def __iter__(self):
            for row in super().__iter__():
                Rows.visited += 1
                yield row

    def load(rows):
        raise LookupError(f"no customer is called {rows[-1]}")

    rows = Rows(f"name{n}" for n in range(100_000))
    with pytest.raises(LookupError) as raised:
        load(rows)
    assert Redacted.of(raised.value, rows).message == "no customer is called ***"
    assert Rows.visited <= MAX_VALUES + 1


@pytest.mark.parametrize("error", [ValueError, KeyError])
def test_a_validator_does_not_show_the_input(error):
    def refuse(number):
        raise error(f"{number} is not a card number")

    def pay(cards: dict[str, Annotated[str, pydantic.AfterValidator(refuse)]]): ...

    with pytest.raises(InvalidInput, match=r"\*\*\* is not a card number") as raised:
        read_input(Job(pay), '{"ann@example.com": "4111-Zq7"}')
    assert not re.search("Zq7|ann@", str(raised.value))


@pytest.mark.parametrize(
    ("value", "text", "safe"),
    [
        ("张三丰", "用户张三丰不存在", "用户***不存在"),
        ("17,Bob Lee,42", "bad float: 'Bob Lee'", "bad float: '*** ***'"),
        ("4111 1111 1234", "card 411111111234", "card ***"),
        (list(range(9000)), "Warehouse lacks 8999", "Warehouse lacks ***"),
    ],
    ids=["no spaces", "a field", "joined", "many ids"],
)
def test_a_part_of_an_argument_is_hidden(value, text, safe):
    assert redact(text, [value]) == safe


def test_a_group_shows_its_first_error():
    group = ExceptionGroup("in a TaskGroup", [KeyError("EUR")])
    assert Redacted.of(group).message.endswith(": KeyError: 'EUR'")
