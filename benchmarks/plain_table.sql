-- Where the other contenders write. They get the cheapest version that is right on this workload: the offset.
CREATE DATABASE $db;

CREATE TABLE $db.stored
(
    $columns,
    version UInt64,
    deleted UInt8
)
ENGINE = ReplacingMergeTree(version, deleted) ORDER BY id;

CREATE VIEW $db.customers AS SELECT * EXCEPT (version, deleted) FROM $db.stored FINAL;
