CREATE TABLE resilience.receipts (
    key text COLLATE "C" PRIMARY KEY,
    result text,  -- JSON; null only inside the transaction that claimed the key
    expires_at timestamptz NOT NULL
);

CREATE INDEX ON resilience.receipts (expires_at);

-- The stored result, or null if the key is now this transaction's. Waits for a rival to end.
CREATE FUNCTION resilience.claim(wanted text, keep_seconds float8) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    stored text;
BEGIN
    LOOP
        INSERT INTO resilience.receipts (key, expires_at)
        VALUES (wanted, now() + make_interval(secs => keep_seconds))
        ON CONFLICT DO NOTHING;
        IF FOUND THEN RETURN NULL; END IF;
        SELECT result INTO stored FROM resilience.receipts WHERE key = wanted;
        IF FOUND THEN RETURN stored; END IF;
        -- It was pruned between the two statements.
    END LOOP;
END $$;

CREATE FUNCTION resilience.seal(claimed text, outcome text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE resilience.receipts SET result = outcome WHERE key = claimed;
END $$;

CREATE FUNCTION resilience.refuse_commit() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_transaction_termination
    USING MESSAGE = 'commit-once work must not commit by itself; it was rolled back';
END $$;

CREATE FUNCTION resilience.prune_receipts(most int) RETURNS bigint
LANGUAGE sql AS $$
    WITH pruned AS (
        DELETE FROM resilience.receipts WHERE key = ANY (ARRAY(
            SELECT key FROM resilience.receipts WHERE expires_at < now()
            ORDER BY expires_at LIMIT most FOR UPDATE SKIP LOCKED
        ))
        RETURNING 1
    )
    SELECT count(*) FROM pruned
$$;
