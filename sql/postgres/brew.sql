-- Brew's source database. Run it once, in an empty database of a server with wal_level=logical.

CREATE TABLE customers (
    id         bigint PRIMARY KEY,
    email      text,
    full_name  text,
    status     text,
    updated_at timestamptz
);

-- Written in the transaction of the change that it describes; routed to events.<aggregate_type>.
CREATE TABLE outbox (
    id             uuid PRIMARY KEY,
    aggregate_type text NOT NULL,
    aggregate_id   text NOT NULL,
    type           text NOT NULL,
    payload        jsonb,
    created_at     timestamptz NOT NULL
);

-- With the default identity, an update leaves out the large values that it did not change.
ALTER TABLE customers REPLICA IDENTITY FULL;
ALTER TABLE outbox REPLICA IDENTITY FULL;

-- A row here asks Debezium for an incremental snapshot. It needs these three columns, in this order.
CREATE TABLE debezium_signal (
    id   varchar(64) PRIMARY KEY,
    type varchar(32) NOT NULL,
    data text
);

-- Made by hand, so that the connector's user need not own the tables.
CREATE PUBLICATION dbz_publication FOR TABLE customers, outbox, debezium_signal;
