-- No table has a unique constraint, so nothing but the library stands between a fault and a duplicate.
CREATE TABLE accepted (id text, kind text, effects int, charges int);
CREATE TABLE ended (id text, outcome text);
CREATE TABLE effects (
    number bigserial,
    id text,
    part text,
    at timestamptz DEFAULT clock_timestamp(),
    setting text DEFAULT current_setting('chaos.setting', true)
);
CREATE TABLE turns (key int, turn int);
CREATE INDEX ON turns (key, turn);
CREATE TABLE accounts AS SELECT 1 AS id;
-- What the provider saw. It is filled at the end.
CREATE TABLE calls (charge text, tenant text, key text, began float8, ended float8, is_charged bool);
