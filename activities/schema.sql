CREATE TABLE IF NOT EXISTS accounts (
    customer_id bigint PRIMARY KEY,
    cents bigint NOT NULL
);

CREATE TABLE IF NOT EXISTS ledger (
    customer_id bigint NOT NULL REFERENCES accounts,
    kind text NOT NULL,
    reference text NOT NULL,
    cents bigint NOT NULL,
    booked_at timestamptz NOT NULL DEFAULT now()
);
