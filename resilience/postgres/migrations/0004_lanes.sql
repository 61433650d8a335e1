-- The outbox's rows by job, priority and fairness key. The last two are kept in `trace`, since a new
-- column would stall the workers of release 0.1.0. The condition is spelled like no other index's, so
-- that a query can ask for this one, however old the table's statistics are.
CREATE INDEX jobs_by_lane ON resilience.jobs (
    namespace, task_queue, name, coalesce(trace::jsonb ->> 'lane', '3') COLLATE "C", created_at
) WHERE state || '' = 'CREATED';
