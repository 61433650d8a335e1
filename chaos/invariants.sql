-- An accepted job was lost, or did not do all its work
SELECT id FROM accepted LEFT JOIN effects USING (id)
GROUP BY id, accepted.effects HAVING count(DISTINCT part) <> accepted.effects;

-- Work was committed twice
SELECT id, part FROM effects GROUP BY id, part HAVING count(*) > 1;

-- Two holders of one key interleaved
SELECT key, turn FROM turns GROUP BY key, turn HAVING count(*) > 1;

-- A job did not end well
SELECT id, outcome FROM accepted LEFT JOIN ended USING (id) WHERE outcome IS DISTINCT FROM 'succeeded';

-- A job ran though its transaction was rolled back
SELECT id FROM effects WHERE id LIKE 'rolled-back%';

-- Steps ran out of order
SELECT id FROM effects AS a JOIN effects AS b USING (id)
WHERE a.part = 'first' AND b.part = 'second' AND a.at > b.at;

-- A row is stuck in the outbox
SELECT id, state FROM resilience.jobs WHERE state IN ('CREATED', 'QUEUED', 'RUNNING');

-- The schedule never fired
SELECT 'none' WHERE NOT EXISTS (SELECT FROM effects WHERE id = 'schedule');
