-- Columns are always named: a prepared `SELECT *` fails for good once a column is added.
-- A name in braces stands for one of the parts in table.py.

-- name: insert
INSERT INTO resilience.jobs (namespace, id, name, task_queue, input, lineage, trace, due_at)
VALUES (
    %(namespace)s, %(id)s, %(name)s, %(task_queue)s, %(input)s, %(lineage)s, %(trace)s,
    clock_timestamp() + make_interval(secs => %(delay)s)
)
ON CONFLICT DO NOTHING
RETURNING created_at

-- name: get
SELECT id, name, task_queue, state, input, lineage, trace, result, error_type, error_message,
    created_at, finished_at
FROM resilience.jobs WHERE namespace = %(namespace)s AND id = %(id)s

-- name: confirm
-- The lock writes to the log, so the commit waits until a synchronous standby has the row too.
SELECT id, name, task_queue, state, input, lineage, trace, result, error_type, error_message,
    created_at, finished_at
FROM resilience.jobs WHERE namespace = %(namespace)s AND id = %(id)s FOR KEY SHARE

-- name: names
-- Hops from name to name along the index, so it is quick on any number of rows.
WITH RECURSIVE found (name) AS (
    SELECT min(name) FROM resilience.jobs WHERE namespace = %(namespace)s AND task_queue = %(task_queue)s
    UNION ALL
    SELECT (
        SELECT min(name) FROM resilience.jobs
        WHERE namespace = %(namespace)s AND task_queue = %(task_queue)s AND name > found.name
    ) FROM found WHERE name IS NOT NULL
)
SELECT name FROM found WHERE name IS NOT NULL

-- name: page
-- The newest few of each name and state, merged: one index serves every filter.
SELECT page.* FROM unnest(%(queues)s::text[]) AS q (task_queue), unnest(%(names)s::text[]) AS n (name),
unnest(%(states)s::text[]) AS s (state), LATERAL (
    SELECT id, name, state, created_at, finished_at, error_type, error_message, trace,
        CASE WHEN state = 'FAILED' THEN lineage END AS lineage
    FROM resilience.jobs
    WHERE (namespace, task_queue, name, state) = (%(namespace)s, q.task_queue, n.name, s.state)
        AND (created_at, id) < (coalesce(%(before)s::timestamptz, 'infinity'), %(before_id)s)
        AND created_at >= coalesce(%(since)s::timestamptz, '-infinity')
        AND NOT (%(only_own)s AND state IN ('QUEUED', 'RUNNING') AND {batch} IS NULL)
    ORDER BY created_at DESC, id DESC LIMIT %(limit)s
) AS page
ORDER BY created_at DESC, id DESC LIMIT %(limit)s

-- name: cancel
-- A row that nobody has ends at once. Whoever has any other will see the request.
UPDATE resilience.jobs SET
    cancel_requested = true,
    (state, finished_at) = (
        SELECT CASE WHEN is_free THEN 'CANCELLED' ELSE state END, CASE WHEN is_free THEN now() END
        FROM coalesce({batch} = '' OR (%(force)s AND {batch} <> 'none'), state = 'CREATED' AND NOT claimed)
            AS is_free
    )
WHERE namespace = %(namespace)s AND id = %(id)s AND finished_at IS NULL
    AND (state = 'CREATED' OR {batch} IS NOT NULL)
RETURNING id

-- name: waiting_names
WITH RECURSIVE found (name) AS (
    (SELECT name FROM resilience.jobs WHERE {waiting} ORDER BY name LIMIT 1)
    UNION ALL
    SELECT (SELECT name FROM resilience.jobs WHERE {waiting} AND name > found.name ORDER BY name LIMIT 1)
    FROM found WHERE name IS NOT NULL
)
SELECT name FROM found WHERE name IS NOT NULL

-- name: next_in_line
-- A part of the next two. It hops from lane to lane along the index, and takes the oldest rows of each
-- in turn. In the priority of the lane `after`, it begins after that one.
WITH RECURSIVE lanes (priority, lane, number) AS (
    SELECT priority, (
        SELECT {lane} FROM resilience.jobs
        WHERE {waiting} AND name = %(name)s AND {lane} < (priority + 1)::text AND {lane} >= CASE
            WHEN starts_with(%(after)s, priority::text) THEN %(after)s || chr(1) ELSE priority::text
        END
        ORDER BY 1 LIMIT 1
    ), 1 FROM generate_series(1, %(last_priority)s::int) AS priority
    UNION ALL
    SELECT priority, (
        SELECT {lane} FROM resilience.jobs
        WHERE {waiting} AND name = %(name)s AND {lane} < (priority + 1)::text AND {lane} > lanes.lane
        ORDER BY 1 LIMIT 1
    ), number + 1 FROM lanes WHERE lane IS NOT NULL AND number < %(limit)s
)
SELECT id FROM (SELECT *, count(*) OVER (PARTITION BY priority) FROM lanes WHERE lane IS NOT NULL) AS lanes,
LATERAL (
    SELECT id, row_number() OVER () AS turn FROM (
        SELECT id FROM resilience.jobs
        WHERE {waiting} AND name = %(name)s AND {lane} = lanes.lane AND check_at <= now()
        ORDER BY created_at LIMIT least(%(each)s, ceil(%(limit)s::float8 / lanes.count))::int
        FOR UPDATE SKIP LOCKED
    ) AS oldest
) AS due
ORDER BY priority, turn, lane LIMIT %(limit)s

-- name: claim_to_start
-- A claim is a lease, so the rows of a relay that died are taken up again.
UPDATE resilience.jobs SET claimed = true, check_at = now() + interval '10 s', trace = {without_batch}
WHERE namespace = %(namespace)s AND id = ANY (ARRAY({next_in_line}))
RETURNING {claimed}

-- name: claim_for_batch
UPDATE resilience.jobs SET
    state = 'RUNNING',
    check_at = now() + interval '2 s',
    trace = (coalesce(trace, '{}')::jsonb - 'problem' || jsonb_build_object('batch', %(batch)s::text))::text
WHERE namespace = %(namespace)s AND id = ANY (ARRAY({next_in_line}))
RETURNING {claimed}

-- name: mark_started
-- One that is to be cancelled stays, and comes round again at once.
UPDATE resilience.jobs SET
    state = CASE WHEN cancel_requested THEN state ELSE 'QUEUED' END,
    check_at = CASE
        WHEN cancel_requested THEN now()
        ELSE greatest(due_at, now()) + make_interval(secs => %(first_look)s)
    END
WHERE namespace = %(namespace)s AND id = ANY (%(ids)s) AND state || '' = 'CREATED'

-- name: claim_to_follow
-- A young job is looked at often, and an old one every half minute. A batched job whose wait is over
-- goes back into the outbox.
UPDATE resilience.jobs SET
    state = CASE WHEN {batch} = '' THEN 'CREATED' ELSE state END,
    check_at = now() + CASE
        WHEN {batch} = '' THEN interval '0'
        WHEN {batch} <> '' THEN interval '2 s'
        ELSE least(greatest((now() - due_at) / 4, interval '0.5 s'), interval '30 s')
    END
WHERE namespace = %(namespace)s AND id = ANY (ARRAY(
    SELECT id FROM resilience.jobs
    WHERE namespace = %(namespace)s AND state IN ('QUEUED', 'RUNNING') AND check_at <= now()
        AND task_queue = %(task_queue)s
    ORDER BY check_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
))
RETURNING id, state, {batch} AS batch

-- name: record
-- `changes` is an object by id.
UPDATE resilience.jobs SET (state, result, error_type, error_message, lineage, finished_at) = (
    SELECT state, result, error ->> 'type', error ->> 'message', coalesce(lineage, jobs.lineage), finished_at
    FROM jsonb_to_record(%(changes)s::jsonb -> id)
        AS (state text, result text, error jsonb, lineage text, finished_at timestamptz)
)
WHERE namespace = %(namespace)s AND id = ANY (ARRAY(SELECT jsonb_object_keys(%(changes)s::jsonb)))
    AND finished_at IS NULL

-- name: record_in_batch
-- The same for the rows that a batch still has. One that is to `wait` leaves it.
UPDATE resilience.jobs SET
    (state, result, error_type, error_message, lineage, trace, due_at, check_at, finished_at) = (
        SELECT next, result, error ->> 'type', error ->> 'message', coalesce(lineage, jobs.lineage),
            CASE WHEN has_ended THEN trace ELSE (trace::jsonb || jsonb_build_object(
                'batch', coalesce(batch, %(batch)s), 'problem', problem, 'progress', progress
            ))::text END,
            CASE WHEN batch = '' THEN now() + make_interval(secs => wait) ELSE due_at END,
            coalesce(now() + make_interval(secs => wait), check_at),
            CASE WHEN has_ended THEN now() END
        FROM jsonb_to_record(%(changes)s::jsonb -> id) AS (
            state text, result text, error jsonb, lineage text,
            batch text, wait float8, problem text, progress jsonb
        ),
        coalesce(CASE WHEN cancel_requested AND batch = '' THEN 'CANCELLED' END, state) AS next,
        coalesce(next NOT IN ('QUEUED', 'RUNNING')) AS has_ended
    )
WHERE namespace = %(namespace)s AND id = ANY (ARRAY(SELECT jsonb_object_keys(%(changes)s::jsonb)))
    AND finished_at IS NULL AND {batch} = %(batch)s

-- name: unwanted
SELECT id FROM resilience.jobs
WHERE namespace = %(namespace)s AND id = ANY (%(ids)s)
    AND (cancel_requested OR {batch} IS DISTINCT FROM %(batch)s)

-- name: give_back
UPDATE resilience.jobs SET state = 'CREATED', check_at = now(), trace = (trace::jsonb || '{"batch": ""}')::text
WHERE namespace = %(namespace)s AND state IN ('QUEUED', 'RUNNING') AND {batch} = %(batch)s
    AND id <> ALL (%(known)s::text[])

-- name: recall
UPDATE resilience.jobs SET state = 'CREATED', due_at = now(), check_at = now()
WHERE namespace = %(namespace)s AND id = %(id)s AND finished_at IS NULL AND {batch} = ''

-- name: take_from_batch
UPDATE resilience.jobs SET claimed = true, trace = (trace::jsonb || '{"batch": "none"}')::text
WHERE namespace = %(namespace)s AND id = ANY (%(ids)s) AND finished_at IS NULL AND {batch} = %(batch)s
RETURNING {claimed}

-- name: leave_batch
-- One that has been cancelled meanwhile stays, and comes round again.
UPDATE resilience.jobs SET trace = {without_batch}
WHERE namespace = %(namespace)s AND id = %(id)s AND cancel_requested = %(cancelled)s

-- name: prune
DELETE FROM resilience.jobs
WHERE namespace = %(namespace)s AND id = ANY (ARRAY(
    SELECT id FROM resilience.jobs
    WHERE namespace = %(namespace)s AND finished_at < now() - make_interval(secs => %(retention)s)
    ORDER BY finished_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
))
RETURNING id

-- name: exists
SELECT to_regclass('resilience.jobs') IS NOT NULL AS exists

-- name: lag
SELECT coalesce(extract(epoch FROM now() - min(since)), 0)::float8 AS seconds FROM (
    SELECT CASE WHEN due_at < now() THEN due_at ELSE created_at END AS since
    FROM resilience.jobs WHERE namespace = %(namespace)s AND state = 'CREATED'
    ORDER BY check_at LIMIT 10000
) AS waiting
