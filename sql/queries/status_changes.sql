-- How customers move between statuses. It needs history = true.
SELECT before, status AS after, count() AS changes
FROM
(
    SELECT op, status, lagInFrame(status) OVER (PARTITION BY id ORDER BY valid_from, valid_to) AS before
    FROM customers_history
)
WHERE op = 'u' AND before != status
GROUP BY before, after
ORDER BY changes DESC, before, after;
