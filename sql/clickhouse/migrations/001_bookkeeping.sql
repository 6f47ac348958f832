-- What brew-cdc remembers beside the rows. A migration must be safe to run twice: several workers
-- may start at once, and all migrations run again when a table is found missing.

-- Each row is a table's layout as JSON. Rows are only added; those of one generation are merged when read.
CREATE TABLE IF NOT EXISTS $cdc.catalog $on_cluster
(
    `table` String,
    generation UInt32,
    physical String,
    live Bool,
    layout String,
    at DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ${replicated}MergeTree ORDER BY (`table`, generation, at) SETTINGS $durable;

-- The ledger. A batch adds one row for each partition. A pass has no gaps, so its rows merge into one.
CREATE TABLE IF NOT EXISTS $cdc.processed_offsets $on_cluster
(
    `group` String,
    `table` String,
    table_id String,
    topic String,
    topic_id String,
    `partition` Int32,
    pass UInt32,
    epoch UInt64,
    outcome LowCardinality(String) COMMENT 'applied, or skipped by a reset or by retention',
    first_offset SimpleAggregateFunction(min, Int64),
    last_offset SimpleAggregateFunction(max, Int64),
    events SimpleAggregateFunction(sum, UInt64),
    high SimpleAggregateFunction(max, UInt64) COMMENT 'the highest lsn read',
    changed_at SimpleAggregateFunction(max, DateTime64(6, 'UTC')) COMMENT 'when the source made the last change',
    at SimpleAggregateFunction(max, DateTime64(6, 'UTC')) DEFAULT now64(6)
)
ENGINE = ${replicated}AggregatingMergeTree
ORDER BY (table_id, `group`, `table`, topic, topic_id, `partition`, pass, epoch, outcome) SETTINGS $durable;

-- From each offset on, a partition's versions have this epoch and floor. Never expired.
CREATE TABLE IF NOT EXISTS $cdc.version_marks $on_cluster
(
    `table` String,
    topic_id String,
    `partition` Int32,
    `offset` Int64,
    epoch UInt64,
    floor UInt64
)
ENGINE = ${replicated}ReplacingMergeTree
ORDER BY (`table`, topic_id, `partition`, `offset`, epoch, floor) SETTINGS $durable;

-- Views hide the rows from before a table's last truncate.
CREATE TABLE IF NOT EXISTS $cdc.truncations $on_cluster
(
    physical String,
    epoch UInt64,
    lsn UInt64,
    changed_at DateTime64(6, 'UTC')
)
ENGINE = ${replicated}ReplacingMergeTree ORDER BY (physical, epoch, lsn) SETTINGS $durable;

-- Open dead letters. Each points at its event and holds none of it.
CREATE TABLE IF NOT EXISTS $cdc.dead_letters $on_cluster
(
    `table` String,
    generation UInt32,
    topic String,
    topic_id String,
    `partition` Int32,
    `offset` Int64,
    `column` String,
    reason LowCardinality(String),
    at DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ${replicated}ReplacingMergeTree
ORDER BY (`table`, generation, topic_id, `partition`, `offset`) SETTINGS $durable;

-- Halts and notices with their cures. The partition is -1 where one concerns the whole table.
CREATE TABLE IF NOT EXISTS $cdc.conditions $on_cluster
(
    `table` String,
    topic String,
    `partition` Int32,
    kind String,
    halted Bool,
    open Bool,
    cause String,
    cure String,
    at DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ${replicated}ReplacingMergeTree(at) ORDER BY (`table`, topic, `partition`, kind) SETTINGS $durable;

-- The latest of Debezium's heartbeats that a partition was stored up to.
CREATE TABLE IF NOT EXISTS $cdc.heartbeats $on_cluster
(
    `table` String,
    topic String,
    `partition` Int32,
    at DateTime64(6, 'UTC')
)
ENGINE = ${replicated}ReplacingMergeTree(at) ORDER BY (`table`, topic, `partition`) SETTINGS $durable;

-- Forgotten rows, as tags. Rows are only added, so their number tells a worker that its copy is old.
CREATE TABLE IF NOT EXISTS $cdc.suppressed $on_cluster
(
    `table` String,
    `columns` Array(String),
    form LowCardinality(String),
    tag String,
    at DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ${replicated}MergeTree ORDER BY (`table`, tag) SETTINGS $durable;

-- The first row counts. Its key is empty where the config holds it.
CREATE TABLE IF NOT EXISTS $cdc.suppression_key $on_cluster
(
    `key` String,
    fingerprint String,
    at DateTime64(6, 'UTC') DEFAULT now64(6)
)
ENGINE = ${replicated}MergeTree ORDER BY at SETTINGS $durable;

-- Which rows an erasure is deleting, while it runs. A mutation's text is kept, so it must not list them.
CREATE TABLE IF NOT EXISTS $cdc.erasing $on_cluster
(
    run String,
    digest FixedString(16),
    at DateTime DEFAULT now()
)
ENGINE = ${replicated}MergeTree PARTITION BY run ORDER BY digest TTL at + INTERVAL 1 DAY
SETTINGS old_parts_lifetime = 1;
