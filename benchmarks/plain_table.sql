-- Where the other contenders write. They get the cheapest version that is right on this workload: the offset.
CREATE DATABASE $db;

CREATE TABLE $db.stored
(
    id Int64,
    email Nullable(String),
    full_name Nullable(String),
    status Nullable(String),
    updated_at Nullable(DateTime64(6, 'UTC')),
    version UInt64,
    deleted UInt8
)
ENGINE = ReplacingMergeTree(version, deleted) ORDER BY id;

CREATE VIEW $db.customers AS SELECT * EXCEPT (version, deleted) FROM $db.stored FINAL;
