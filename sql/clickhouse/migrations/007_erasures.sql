-- Each run of `forget`, written as it begins and again as it ends. It names nobody.
CREATE TABLE IF NOT EXISTS $cdc.erasures__0 $on_cluster
(
    run String,
    at DateTime64(6, 'UTC'),
    reason String,
    `table` String COMMENT 'empty for an imported list',
    removed Map(String, UInt64),
    untied Array(String),
    finished UInt8
)
ENGINE = ${replicated}ReplacingMergeTree(finished) ORDER BY run SETTINGS $durable;
