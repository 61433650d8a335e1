-- Columns are always named: a prepared `SELECT *` fails for good once a column is added.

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
    SELECT id, name, state, created_at, finished_at, error_type, error_message,
        CASE WHEN state = 'FAILED' THEN lineage END AS lineage
    FROM resilience.jobs
    WHERE (namespace, task_queue, name, state) = (%(namespace)s, q.task_queue, n.name, s.state)
        AND (created_at, id) < (coalesce(%(before)s::timestamptz, 'infinity'), %(before_id)s)
        AND created_at >= coalesce(%(since)s::timestamptz, '-infinity')
    ORDER BY created_at DESC, id DESC LIMIT %(limit)s
) AS page
ORDER BY created_at DESC, id DESC LIMIT %(limit)s

-- name: cancel
UPDATE resilience.jobs SET
    cancel_requested = true,
    state = CASE WHEN claimed THEN state ELSE 'CANCELLED' END,
    finished_at = CASE WHEN NOT claimed THEN now() END
WHERE namespace = %(namespace)s AND id = %(id)s AND state = 'CREATED'
RETURNING id

-- name: claim_to_start
-- A claim is a lease, so the rows of a relay that died are taken up again.
-- A lane is a priority and a fairness key. This hops from lane to lane along an index, as `names` does,
-- and takes the oldest rows of each in turn. In the priority of the lane `after`, it begins after that.
-- The two needless operators keep the planner from jobs_to_start, which has every queue's rows.
WITH RECURSIVE lanes (priority, lane, number) AS (
    SELECT priority, (
        SELECT min({lane}) FROM resilience.jobs
        WHERE (namespace, task_queue, state) = (%(namespace)s, %(task_queue)s, 'CREATED')
            AND {lane} < (priority + 1)::text AND {lane} >= CASE
                WHEN starts_with(%(after)s, priority::text) THEN %(after)s || chr(1) ELSE priority::text
            END
    ), 1 FROM generate_series(1, %(last_priority)s::int) AS priority
    UNION ALL
    SELECT priority, (
        SELECT min({lane}) FROM resilience.jobs
        WHERE (namespace, task_queue, state) = (%(namespace)s, %(task_queue)s, 'CREATED')
            AND {lane} < (priority + 1)::text AND {lane} > lanes.lane
    ), number + 1 FROM lanes WHERE lane IS NOT NULL AND number < %(limit)s
)
UPDATE resilience.jobs SET claimed = true, check_at = now() + interval '10 s'
WHERE namespace = %(namespace)s AND id = ANY (ARRAY(
    SELECT id FROM resilience.jobs
    WHERE namespace = %(namespace)s AND state || '' = 'CREATED' AND check_at <= now() AND id = ANY (ARRAY(
        SELECT id FROM lanes, LATERAL (
            SELECT id, row_number() OVER (ORDER BY created_at) AS turn FROM resilience.jobs
            WHERE (namespace, task_queue, state) = (%(namespace)s, %(task_queue)s, 'CREATED')
                AND {lane} = lanes.lane AND check_at + interval '0' <= now()
            ORDER BY created_at LIMIT %(each)s
        ) AS due
        WHERE lane IS NOT NULL ORDER BY priority, turn, lane LIMIT %(limit)s
    ))
    FOR UPDATE SKIP LOCKED
))
RETURNING id, name, input, lineage, trace, cancel_requested, due_at, now(), {lane} AS lane

-- name: mark_started
-- One that is to be cancelled stays, and comes round again at once.
UPDATE resilience.jobs SET
    state = CASE WHEN cancel_requested THEN state ELSE 'QUEUED' END,
    check_at = CASE WHEN cancel_requested THEN now() ELSE greatest(due_at, now()) + interval '0.2 s' END
WHERE namespace = %(namespace)s AND id = ANY (%(ids)s) AND state = 'CREATED'

-- name: claim_to_follow
-- A young job is looked at often, and an old one every half minute.
UPDATE resilience.jobs
SET check_at = now() + least(greatest((now() - due_at) / 4, interval '0.5 s'), interval '30 s')
WHERE namespace = %(namespace)s AND id = ANY (ARRAY(
    SELECT id FROM resilience.jobs
    WHERE namespace = %(namespace)s AND state IN ('QUEUED', 'RUNNING') AND check_at <= now()
        AND task_queue = %(task_queue)s
    ORDER BY check_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
))
RETURNING id, state

-- name: record
UPDATE resilience.jobs SET
    state = %(state)s,
    result = %(result)s,
    error_type = %(error_type)s,
    error_message = %(error_message)s,
    lineage = coalesce(%(lineage)s, lineage),
    finished_at = %(finished_at)s
WHERE namespace = %(namespace)s AND id = %(id)s AND finished_at IS NULL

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
SELECT coalesce(extract(epoch FROM now() - min(created_at)), 0)::float8 AS seconds FROM (
    SELECT created_at FROM resilience.jobs WHERE namespace = %(namespace)s AND state = 'CREATED'
    ORDER BY check_at LIMIT 10000
) AS waiting
