-- The stored rows of the keys that settled_rows.sql found changed.
-- A version above the watermark's is in a recent part. Of those, the one seen then is taken if it is still there.
SELECT $stored FROM
(
    SELECT $stored, _deleted FROM $rows
    PREWHERE __cdc_fast AND ($key) IN (SELECT $key FROM ($recent) WHERE NOT _late)
    WHERE $last_block > __cdc_mark.5
    ORDER BY ($key, _block_number) IN (SELECT $key, _inserted FROM ($recent)) DESC, _version DESC, _block_number DESC
    LIMIT 1 BY $key
)
WHERE _deleted = 0
UNION ALL
-- A late row, as of a replay, may have lost to an older part's. With no watermark to use, this is every row.
SELECT $stored FROM ($live_rows) WHERE NOT __cdc_fast OR ($key) IN (SELECT $key FROM ($recent) WHERE _late);
