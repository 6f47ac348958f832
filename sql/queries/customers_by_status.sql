-- A view holds exactly the live rows, so a plain count is right.
SELECT status, count() AS customers
FROM customers
GROUP BY status
ORDER BY customers DESC, status;
