-- Outbox events by the status that their customer has now. The pseudonym joins a JSON payload to a column.
SELECT customers.status AS status, outbox.type AS type, uniqExact(outbox.id) AS events
FROM outbox
INNER JOIN customers ON JSONExtractString(outbox.payload, 'email') = customers.email
GROUP BY status, type
ORDER BY status, type;
