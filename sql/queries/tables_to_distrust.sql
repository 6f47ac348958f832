-- Run this before a report: it is empty while every table is current and whole.
SELECT `table`, current_as_of, dead_letters, halt
FROM freshness
WHERE age_seconds IS NULL OR age_seconds > 300 OR dead_letters > 0 OR halted
ORDER BY `table`;
