-- The fastest set-up found. Blocks are large, and each consumer has its own thread. A format parses each message
-- on its own, so it is twice as fast to take the bytes as they are, and parse a block at a time in the view.
CREATE TABLE $db.queue (raw String)
ENGINE = Kafka SETTINGS kafka_format = 'RawBLOB', $settings;

-- The HMAC is spelled out with its two pads, which takes a fifth of the time of the function HMAC.
CREATE MATERIALIZED VIEW $db.copy TO $db.stored AS
WITH JSONExtract(raw, 'Tuple(op String, before Tuple(id Int64), after $row)') AS event
SELECT
    if(deleted, event.before.id, event.after.id) AS id,
    lower(hex(substring(SHA256($outer || SHA256($inner || lower(trimBoth(event.after.email)))), 1, 16))) AS email,
    lower(hex(substring(SHA256($outer || SHA256($inner || event.after.full_name)), 1, 16))) AS full_name,
    event.after.status AS status,
    toDateTime64OrNull(substring(event.after.updated_at, 1, 26), 6, 'UTC') AS updated_at,
    _offset AS version,
    event.op = 'd' AS deleted
FROM $db.queue
WHERE raw != '';
