-- The outbox's rows by priority and fairness key. These are kept in `trace`, since a new column would
-- stall the workers of release 0.1.0.
CREATE INDEX jobs_by_lane ON resilience.jobs (
    namespace,
    task_queue,
    (coalesce(trace::jsonb ->> 'priority', '3') || coalesce(trace::jsonb ->> 'fairness', '')) COLLATE "C",
    created_at
) WHERE state = 'CREATED';
