-- The fastest set-up found. Blocks are large, and each consumer has its own thread. A format parses each message
-- on its own, so it is twice as fast to take the bytes as they are, and parse a block at a time in the view.
CREATE TABLE $db.queue (raw String)
ENGINE = Kafka SETTINGS kafka_format = 'RawBLOB', $settings;

-- Of JSON with a schema, the payload is cut out unparsed.
CREATE MATERIALIZED VIEW $db.copy TO $db.stored AS
WITH JSONExtract($payload, 'Tuple(op String, before Tuple(id Int64), after $row)') AS event
SELECT $values, _offset AS version, event.op = 'd' AS deleted
FROM $db.queue
WHERE raw != '';
