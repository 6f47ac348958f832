-- As the engine's documentation has it: JSONEachRow, with typed tuples that parse only the fields that are used.
CREATE TABLE $db.queue (op LowCardinality(String), before Tuple(id Int64), after $row)
ENGINE = Kafka SETTINGS kafka_format = 'JSONEachRow', input_format_skip_unknown_fields = 1, $settings;

CREATE MATERIALIZED VIEW $db.copy TO $db.stored AS
SELECT
    if(deleted, before.id, after.id) AS id,
    lower(hex(substring(HMAC('sha256', lower(trimBoth(after.email)), $secret), 1, 16))) AS email,
    lower(hex(substring(HMAC('sha256', after.full_name, $secret), 1, 16))) AS full_name,
    after.status AS status,
    toDateTime64OrNull(substring(after.updated_at, 1, 26), 6, 'UTC') AS updated_at,
    _offset AS version,
    op = 'd' AS deleted
FROM $db.queue;
