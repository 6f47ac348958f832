-- A table is as current as its least current partition, and a partition as the later of its last
-- stored change and the last heartbeat that it was stored up to.
WITH
    generations AS
    (
        SELECT `table`, generation, physical, min(at) AS swapped_at
        FROM $cdc.catalog WHERE live
        GROUP BY `table`, generation, physical ORDER BY generation DESC LIMIT 1 BY `table`
    ),
    stored AS
    (
        SELECT
            `table`,
            substring(comment, length($ours) + 1) AS table_id,
            greatest(swapped_at, toDateTime64(metadata_modification_time, 6, 'UTC')) AS live_since
        FROM generations
        INNER JOIN (SELECT name, comment, metadata_modification_time FROM system.tables WHERE database = $cdc_name) AS made
        ON physical = name
    ),
    ledger AS
    (
        SELECT * FROM $cdc.processed_offsets WHERE table_id IN (SELECT table_id FROM stored)
    ),
    -- A topic that was made anew has another id, and perhaps fewer partitions.
    topics AS
    (
        SELECT `table`, topic, topic_id FROM ledger ORDER BY at DESC LIMIT 1 BY `table`, topic
    ),
    partitions AS
    (
        SELECT
            `table`,
            max(moment) AS reached,
            max(opened) = max(max(opened)) OVER (PARTITION BY `table`, topic) AS counts
        FROM
        (
            -- Every partition that a worker has opened has a mark, also one with nothing stored yet.
            SELECT `table`, topic, `partition`, toDateTime64(0, 6, 'UTC') AS moment, 1 AS opened
            FROM $cdc.version_marks AS marks INNER JOIN topics USING (`table`, topic_id)
            UNION ALL
            SELECT `table`, topic, `partition`, toDateTime64(changed_at, 6, 'UTC'), 0 FROM ledger
            UNION ALL
            SELECT `table`, topic, `partition`, at, 0
            FROM $cdc.heartbeats AS beats INNER JOIN stored USING (`table`) WHERE recorded_at >= live_since
        )
        GROUP BY `table`, topic, `partition`
    )
SELECT
    `table`,
    max(id) AS table_id,
    nullIf(min(reached), toDateTime64(0, 6, 'UTC')) AS current_as_of,
    sum(letters) AS dead_letters,
    arrayStringConcat(arraySort(groupUniqArrayIf(why, why != '')), ' ') AS halt
FROM
(
    SELECT `table`, '' AS id, CAST(NULL AS Nullable(DateTime64(6, 'UTC'))) AS reached, toUInt64(0) AS letters, '' AS why
    FROM generations
    UNION ALL
    SELECT `table`, table_id, NULL, 0, '' FROM stored
    UNION ALL
    SELECT `table`, '', reached, 0, '' FROM partitions WHERE counts
    UNION ALL
    SELECT `table`, '', NULL, count(), '' FROM $cdc.dead_letters FINAL
    WHERE (`table`, generation) IN (SELECT `table`, generation FROM generations) GROUP BY `table`
    UNION ALL
    SELECT `table`, '', NULL, 0, concat(cause, ' ', cure) FROM $cdc.conditions FINAL WHERE open AND halted
)
GROUP BY `table`;
