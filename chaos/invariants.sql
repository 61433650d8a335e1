-- An accepted job was lost, or did not do all its work
SELECT id FROM accepted LEFT JOIN effects USING (id)
GROUP BY id, accepted.effects HAVING count(DISTINCT part) <> accepted.effects;

-- Work was committed twice
SELECT id, part FROM effects GROUP BY id, part HAVING count(*) > 1;

-- Two holders of one key interleaved
SELECT key, turn FROM turns GROUP BY key, turn HAVING count(*) > 1;

-- A job did not end well
SELECT id, outcome FROM accepted LEFT JOIN ended USING (id) WHERE outcome IS DISTINCT FROM 'succeeded';

-- Work was committed though it was rolled back, or came after its job had ended
SELECT id FROM effects WHERE id LIKE 'forbidden%';

-- A job had the session settings of another
SELECT id FROM effects WHERE setting <> '';

-- Steps ran out of order
SELECT id FROM effects AS a JOIN effects AS b USING (id)
WHERE a.part = 'first' AND b.part = 'second' AND a.at > b.at;

-- A row is stuck in the outbox
SELECT id, state FROM resilience.jobs WHERE state IN ('CREATED', 'QUEUED', 'RUNNING');

-- The schedule never fired
SELECT 'none' WHERE NOT EXISTS (SELECT FROM effects WHERE id = 'schedule');

-- The provider saw a charge with several idempotency keys
SELECT charge FROM calls GROUP BY charge HAVING count(DISTINCT key) > 1;

-- The provider saw one idempotency key for several charges
SELECT key FROM calls GROUP BY key HAVING count(DISTINCT charge) > 1;

-- A charge did not reach the provider
SELECT id FROM accepted LEFT JOIN calls ON split_part(charge, '/', 1) = id AND is_charged
GROUP BY id, charges HAVING count(DISTINCT charge) <> charges;

-- The rate limit was passed by more than one second's worth
SELECT began, seen FROM (
    SELECT began, count(*) OVER (ORDER BY began RANGE 1 PRECEDING) AS seen FROM calls
) AS seconds WHERE seen > 2 * {rate};

-- A tenant had more calls at once than its limit
SELECT a.charge, count(*) FROM calls AS a JOIN calls AS b USING (tenant)
WHERE b.began <= a.began AND a.began < b.ended GROUP BY a.charge, a.began HAVING count(*) > {concurrency};
