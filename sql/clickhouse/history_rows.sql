-- Each change with the time that it held: until the key's next change, or the next truncate.
SELECT *, if(_deleted = 0 AND (_next IS NULL OR _truncated < _next), _truncated, _next) AS _to
FROM
(
    SELECT
        *,
        min(if(_echo, NULL, _from)) OVER (
            PARTITION BY $key ORDER BY _version DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) AS _next,
        arrayFirst(
            _cut -> (_cut.1, _cut.2) > (_epoch, _lsn),
            (
                SELECT arraySort(groupArray((epoch, lsn, toNullable(changed_at))))
                FROM $cdc.truncations WHERE physical = $physical
            )
        ).3 AS _truncated
    FROM
    (
        SELECT
            *,
            -- A transaction that straddled the snapshot may carry an earlier time than the snapshot's row.
            max(_changed_at) OVER _so_far AS _from,
            -- An unwrapped stream may tell of one delete twice: as a row, and as a tombstone.
            _deleted AND lagInFrame(_deleted) OVER _so_far AS _echo
        FROM $name FINAL
        WINDOW _so_far AS (PARTITION BY $key ORDER BY _version ROWS UNBOUNDED PRECEDING)
    )
);
