-- No table has a unique constraint, so nothing but the library stands between a fault and a duplicate.
CREATE TABLE accepted (id text, kind text, effects int);
CREATE TABLE ended (id text, outcome text);
CREATE TABLE effects (id text, part text, at timestamptz DEFAULT clock_timestamp());
CREATE TABLE turns (key int, turn int);
CREATE INDEX ON turns (key, turn);
