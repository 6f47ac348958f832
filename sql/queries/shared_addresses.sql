-- Accounts that share an email address. Equal addresses have equal pseudonyms, whatever their letter case.
SELECT email, arraySort(groupArray(id)) AS accounts
FROM customers
WHERE email IS NOT NULL
GROUP BY email
HAVING count() > 1
ORDER BY accounts;
