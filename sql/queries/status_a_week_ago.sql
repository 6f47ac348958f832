-- The table as it was. It needs history = true.
SELECT status, count() AS customers
FROM customers_as_of(at = now() - INTERVAL 7 DAY)
GROUP BY status
ORDER BY customers DESC, status;
