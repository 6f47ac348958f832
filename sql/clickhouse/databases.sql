CREATE DATABASE IF NOT EXISTS $database $on_cluster;

CREATE DATABASE IF NOT EXISTS $cdc $on_cluster;

CREATE TABLE IF NOT EXISTS $cdc.migrations $on_cluster
(
    number UInt32,
    at DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ${replicated}ReplacingMergeTree ORDER BY number SETTINGS $durable;
