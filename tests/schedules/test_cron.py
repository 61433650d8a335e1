import datetime as dt

import pytest

from resilience.schedules.calendars import at, on, zone_named
from resilience.schedules.cron import Cron
from tests.schedules.matching import on_server, ours

START = dt.datetime(2032, 1, 1, tzinfo=dt.UTC)  # a Thursday, in a leap year

CASES = {
    "10/20 5 4 * * ?": "2032-01-01T04:05:10 2032-01-01T04:05:30 2032-01-01T04:05:50",
    "0 0 22-2/2 * * ?": "2032-01-01T02 2032-01-01T22 2032-01-02",
    "0 0 0 ? * 1": "2032-01-04 2032-01-11",
    "0 0 0 ? * sat-mon": "2032-01-03 2032-01-04 2032-01-05 2032-01-10",
    "0 0 0 ? * L": "2032-01-03 2032-01-10",
    "0 0 0 L 2 ?": "2032-02-29 2033-02-28",
    "0 0 0 L-29 * ?": "2032-01-02 2032-03-02 2032-04-01",
    "0 0 0 LW * ?": "2032-01-30 2032-02-27 2032-03-31",
    "0 0 0 L-1W * ?": "2032-01-30 2032-02-27 2032-03-30",
    "0 0 0 1W 2,5 ?": "2032-02-02 2032-05-03",
    "0 0 0 31W 9-10 ?": "2032-10-29 2033-10-31",
    "0 0 0 ? * 6L": "2032-01-30 2032-02-27",
    "0 0 0 ? * SUN#5": "2032-02-29 2032-05-30",
    "0 0 0 4 JUL ? 2033-2040/3": "2033-07-04 2036-07-04 2039-07-04",
    "30 8 * * 1": "2032-01-05T08:30",
    "0 0 * * 7": "2032-01-04",
    "0 0 * * FRI-SUN": "2032-01-02 2032-01-03 2032-01-04 2032-01-09",
    "0 0 6 * MON": "2032-01-05 2032-01-06 2032-01-12",
    "0 0 */2 * MON": "2032-01-05 2032-01-19",
    Cron.EVERY_MINUTE: "2032-01-01T00:01",
    "every_five_minutes": "2032-01-01T00:05",
    "EVERY_HOUR": "2032-01-01T01",
    "@daily": "2032-01-02",
    "Every_Week": "2032-01-04",
    "EVERY_MONTH": "2032-02-01",
    "@YEARLY": "2033-01-01",
}


def moments(text):
    return [dt.datetime.fromisoformat(word).replace(tzinfo=dt.UTC) for word in text.split()]


@pytest.mark.parametrize("text", CASES)
async def test_an_expression_fires_when_it_says_here_and_on_the_server(client, text):
    expected, timetable = moments(CASES[text]), Cron(text).timetable
    theirs = await on_server(client, timetable, 2032)
    assert ours(timetable, START, expected[-1]) == expected
    assert await theirs(START, expected[-1]) == expected


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "has 0 fields"),
        ("EVERY_HOURS", "did you mean EVERY_HOUR"),
        ("60 0 0 * * ?", "second: 60 is not a number from 0 to 59"),
        ("0 */0 0 * * ?", "minute: a step should be from 1 to 59"),
        ("0 0 1,,2 * * ?", "hour: '' is not a value"),
        ("0 0 8 * * *", r"exactly one should be \?"),
        ("0 0 8 ? * ?", r"exactly one should be \?"),
        ("0 0 8 1,L * ?", "day of month: .* stand alone"),
        ("0 0 8 ? * 0", "day of week: 0 is not a number from 1 to 7"),
        ("0 0 8 ? * 2#0", "day of week: the number after #"),
        ("0 0 8 ? * MON-FRI/2", "day of week: Quartz ignores the step"),
        ("0 0 8 * * ? 2040-2030", "year: .* backwards"),
        ("0 8 ? * 1", "day of month: .* only with six or seven"),
        ("0 22-2 * * *", "hour: .* backwards"),
        ("0 0 30 2 *", "day of month: .* never fires"),
        ("0 0 0 29 2 ? 2033", "day of month: .* never fires"),
        ("0 0 0 L-30 4 ?", "day of month: .* never fires"),
        ("0 0 0 ? 2 MON#5 2032", "day of week: .* never fires"),
    ],
)
def test_a_refusal_names_the_field_and_the_reason(text, reason):
    with pytest.raises(ValueError, match=reason):
        Cron(text)


def test_an_expression_can_run_out():
    assert Cron("0 0 0 1 1 ? 2032").next_after(START) is None
    assert Cron("@daily", "Asia/Tokyo").next_after(dt.datetime.max.replace(tzinfo=dt.UTC)) is None


def test_the_answer_is_in_the_zone_of_the_expression():
    firing = Cron("0 9 * * *", timezone="asia/tokyo").next_after(
        START - dt.timedelta(microseconds=1)
    )
    assert firing.isoformat() == "2032-01-01T09:00:00+09:00"


@pytest.mark.parametrize(
    ("timetable", "expected"),
    [
        (at("8:00"), "2032-01-01T08 2032-01-02T08"),
        (at(["17:00:30", dt.time(8, 15)]), "2032-01-01T08:15 2032-01-01T17:00:30 2032-01-02T08:15"),
        (on({"month": 12}), "2032-12-01 2033-12-01"),
        (on({"minute": 11}), "2032-01-01T00:11 2032-01-01T01:11"),
        (on({"day": [15, 31], "minute": 5}), "2032-01-15T00:05 2032-01-31T00:05 2032-02-15T00:05"),
    ],
)
def test_at_and_on_fire_when_they_say(timetable, expected):
    assert ours(timetable, START, moments(expected)[-1]) == moments(expected)


@pytest.mark.parametrize("times", ["8", 8, "8pm", "24:00", "8:5", [], dt.time(8, tzinfo=dt.UTC)])
def test_at_refuses_what_is_not_plainly_a_time(times):
    with pytest.raises(ValueError, match="time"):
        at(times)


@pytest.mark.parametrize(
    "fields", [{}, {"week": 1}, {"day": 0}, {"day": []}, {"hour": True}, {"month": 2, "day": 30}]
)
def test_on_refuses_what_cannot_fire(fields):
    with pytest.raises(ValueError, match=r"day|hour"):
        on(fields)


@pytest.mark.parametrize("text", ["Europe/Berln", "berlin"])
def test_an_unknown_zone_suggests_the_nearest(text):
    with pytest.raises(ValueError, match="did you mean Europe/Berlin"):
        zone_named(text)


def test_a_naive_moment_is_refused():
    with pytest.raises(ValueError, match="no time zone"):
        Cron("@daily").next_after(dt.datetime(2032, 1, 1))
