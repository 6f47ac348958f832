-- Typed tuples parse only the fields that are used. Blocks are large, and each consumer has its own thread.
CREATE TABLE $db.queue
(
    op LowCardinality(String),
    before Tuple(id Int64),
    after Tuple(id Int64, email Nullable(String), full_name Nullable(String), status Nullable(String), updated_at Nullable(String))
)
ENGINE = Kafka SETTINGS
    kafka_broker_list = '$brokers', kafka_topic_list = '$topic', kafka_group_name = '$db', kafka_format = 'JSONEachRow',
    kafka_num_consumers = $consumers, kafka_thread_per_consumer = 1, kafka_max_block_size = 262144,
    kafka_poll_max_batch_size = 65536, kafka_poll_timeout_ms = 50, kafka_flush_interval_ms = 3000,
    kafka_consumer_reschedule_ms = 10, input_format_skip_unknown_fields = 1;

-- The HMAC is spelled out with its two pads, which takes a fifth of the time of the function HMAC.
CREATE MATERIALIZED VIEW $db.copy TO $db.stored AS
SELECT
    if(op = 'd', before.id, after.id) AS id,
    lower(hex(substring(SHA256($outer || SHA256($inner || lower(trimBoth(after.email)))), 1, 16))) AS email,
    lower(hex(substring(SHA256($outer || SHA256($inner || after.full_name)), 1, 16))) AS full_name,
    after.status AS status,
    toDateTime64OrNull(substring(after.updated_at, 1, 26), 6, 'UTC') AS updated_at,
    _offset AS version,
    op = 'd' AS deleted
FROM $db.queue;
