import datetime as dt

import pytest

from resilience.schedules.calendars import at
from resilience.schedules.clock_changes import clock_changes
from resilience.schedules.cron import Cron
from resilience.schedules.spec import MAX_PINS, to_spec
from tests.schedules.matching import on_server, ours

NEW_YORK, BERLIN, SYDNEY = "America/New_York", "Europe/Berlin", "Australia/Sydney"
LORD_HOWE, SANTIAGO = "Australia/Lord_Howe", "America/Santiago"


@pytest.mark.parametrize(
    ("zone", "text", "date", "expected"),
    [
        (NEW_YORK, "30 2 * * *", "2030-03-10", "03:00-0400"),
        (NEW_YORK, "30 1 * * *", "2030-11-03", "01:30-0400"),
        (NEW_YORK, "0,30 2,3 * * *", "2030-03-10", "03:00-0400 03:30-0400"),
        (BERLIN, "30 2 * * *", "2030-10-27", "02:30+0200"),
        (BERLIN, "30 2 * * *", "2090-03-26", "03:00+0200"),
        (LORD_HOWE, "15 2 * * *", "2030-10-06", "02:30+1100"),
        (LORD_HOWE, "45 1 * * *", "2030-04-07", "01:45+1100"),
        (SANTIAGO, "@daily", "2030-09-08", "01:00-0300"),
        (NEW_YORK, "30 * * * *", "2030-03-10", "00:30-0500 01:30-0500 03:30-0400"),
        (NEW_YORK, "30 * * * *", "2030-11-03", "00:30-0400 01:30-0400 01:30-0500 02:30-0500"),
        (BERLIN, "0-3 2 * * *", "2030-03-31", ""),
    ],
)
def test_a_time_of_day_fires_once_and_a_rhythm_carries_on(zone, text, date, expected):
    timetable, expected = Cron(text, zone).timetable, expected.split()
    eve = dt.datetime.fromisoformat(date).replace(tzinfo=timetable.zone) - dt.timedelta(seconds=1)
    firings = ours(timetable, eve, eve + dt.timedelta(days=1))
    if text.split()[1:2] == ["*"]:
        firings = firings[: len(expected)]
    assert [f"{firing.astimezone(timetable.zone):%H:%M%z}" for firing in firings] == expected


@pytest.mark.parametrize("zone", [NEW_YORK, BERLIN, SYDNEY, LORD_HOWE, SANTIAGO])
@pytest.mark.parametrize(
    "text",
    [
        "30 1 * * *",
        "30 2 * * *",
        "0,45 0-3,23 * * *",
        "0 * * * *",
        "40 * * * 0,6",
        "*/15 0-3,23 * * *",
    ],
)
async def test_the_server_agrees_around_each_change(client, zone, text):
    timetable = Cron(text, zone).timetable
    theirs = await on_server(client, timetable, 2030)
    changes = clock_changes(timetable.zone, range(2030, 2050))
    for change in changes[:2] + changes[-2:]:
        moment = change.before.replace(tzinfo=timetable.zone).astimezone(dt.UTC)
        end = moment + dt.timedelta(hours=26)
        for minutes in (-1500, -70, -20, 20):
            start = moment + dt.timedelta(minutes=minutes)
            assert await theirs(start, end) == ours(timetable, start, end)


async def test_cutting_out_the_changes_loses_no_other_day(client):
    timetable = at("2:30", BERLIN)
    theirs = await on_server(client, timetable, 2030)
    start, end = (dt.datetime(year, 1, 1, tzinfo=dt.UTC) for year in (2030, 2032))
    firings = await theirs(start, end)
    assert len(firings) == 730
    assert firings == ours(timetable, start, end)


def test_a_spec_stays_small():
    noon = to_spec(at("12:00", BERLIN), 2030)
    assert (len(noon.calendars), len(noon.intervals)) == (1, 0)
    assert not to_spec(Cron("* * * * * ?", BERLIN).timetable, 2030).intervals
    assert 0 < len(to_spec(Cron("* 0-5 * * *", BERLIN).timetable, 2030).intervals) <= MAX_PINS
