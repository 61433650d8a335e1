CREATE TABLE resilience.jobs (
    namespace text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    name text NOT NULL,
    task_queue text NOT NULL,
    state text NOT NULL DEFAULT 'CREATED',
    input text,  -- JSON; null if none was given
    lineage text,  -- JSON: what a retry inherits
    trace text,  -- JSON: the caller's trace context
    result text,  -- JSON
    error_type text,
    error_message text,
    claimed boolean NOT NULL DEFAULT false,  -- Temporal may have it, whatever `state` says
    cancel_requested boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    due_at timestamptz NOT NULL,
    check_at timestamptz NOT NULL DEFAULT now(),  -- when the reconciler should next look at it
    finished_at timestamptz,
    PRIMARY KEY (namespace, id)
);

CREATE INDEX jobs_to_start ON resilience.jobs (namespace, check_at) WHERE state = 'CREATED';
CREATE INDEX jobs_to_follow ON resilience.jobs (namespace, check_at)
    WHERE state IN ('QUEUED', 'RUNNING');
CREATE INDEX jobs_to_prune ON resilience.jobs (namespace, finished_at) WHERE finished_at IS NOT NULL;
CREATE INDEX jobs_to_list ON resilience.jobs (namespace, task_queue, name, state, created_at, id);
