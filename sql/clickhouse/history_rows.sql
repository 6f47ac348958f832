-- Each change with the time that it held: until the key's next change, or the next truncate.
SELECT *, if(_next IS NULL OR _truncated < _next, _truncated, _next) AS _to
FROM
(
    SELECT
        *,
        leadInFrame(toNullable(_from)) OVER (
            PARTITION BY $key ORDER BY _version ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING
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
        -- A transaction that straddled the snapshot may carry an earlier time than the snapshot's row.
        SELECT *, max(_changed_at) OVER (PARTITION BY $key ORDER BY _version ROWS UNBOUNDED PRECEDING) AS _from
        FROM $name FINAL
    )
);
