-- One row for each resource or key that is in use. Times are Unix times. It has no index but its key,
-- so that its many updates stay on their pages.
CREATE TABLE resilience.limits (
    name text COLLATE "C" PRIMARY KEY,  -- the resource, and a digest of the key
    next_turn float8 NOT NULL DEFAULT 0,
    holders jsonb NOT NULL DEFAULT '{}',  -- the end of each holder's lease
    rival text,  -- a process that has been refused a place
    rival_since float8,
    rival_seen float8,
    keep_until float8 NOT NULL DEFAULT 0
) WITH (fillfactor = 50);

-- Seconds until the first of `turns`, which are `step` apart. They are booked unless that is over `ahead`.
CREATE FUNCTION resilience.book_turns(wanted text, step float8, turns int, ahead float8)
RETURNS float8 LANGUAGE plpgsql AS $$
DECLARE
    moment float8;
    due float8;
BEGIN
    INSERT INTO resilience.limits (name) VALUES (wanted)
    ON CONFLICT (name) DO UPDATE SET name = wanted RETURNING next_turn INTO due;
    moment := extract(epoch FROM clock_timestamp());
    due := greatest(due, moment - 0.1);  -- a caller that was late may catch up a little
    IF due <= moment + ahead THEN
        UPDATE resilience.limits SET
            next_turn = due + step * turns,
            keep_until = greatest(keep_until, due + step * turns + 10)
        WHERE name = wanted;
    END IF;
    RETURN due - moment;
END $$;

-- A process that has been refused for half a second gets the next place, so none can starve another.
CREATE FUNCTION resilience.take_place(wanted text, size int, holder text, process text, lease float8)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    moment float8;
    old resilience.limits;
    live jsonb;
    has_rival boolean;
    is_owed boolean;
    is_taken boolean;
BEGIN
    INSERT INTO resilience.limits (name) VALUES (wanted)
    ON CONFLICT (name) DO UPDATE SET name = wanted RETURNING * INTO old;
    moment := extract(epoch FROM clock_timestamp());
    -- Nobody could renew a lease while the server was down.
    SELECT coalesce(jsonb_object_agg(key, value), '{}') INTO live FROM jsonb_each(old.holders - holder)
    WHERE greatest(value::float8, extract(epoch FROM pg_postmaster_start_time()) + lease) > moment;
    has_rival := coalesce(old.rival_seen > moment - 0.5, false);
    is_owed := has_rival AND old.rival <> process AND old.rival_since < moment - 0.5;
    is_taken := (SELECT count(*) FROM jsonb_each(live)) + is_owed::int < size;
    IF is_taken THEN
        live := live || jsonb_build_object(holder, moment + lease);
        old.rival_seen := CASE WHEN old.rival <> process THEN old.rival_seen END;
    ELSIF NOT has_rival THEN
        SELECT process, moment, moment INTO old.rival, old.rival_since, old.rival_seen;
    ELSIF old.rival = process THEN
        old.rival_seen := moment;
    END IF;
    UPDATE resilience.limits SET
        holders = live, rival = old.rival, rival_since = old.rival_since, rival_seen = old.rival_seen,
        keep_until = greatest(keep_until, moment + 2 * lease)
    WHERE name = wanted;
    RETURN is_taken;
END $$;
