-- Keys are renumbered while nothing keeps them unique, so two rows share each for a moment.
CREATE TABLE ranks (id int CONSTRAINT one_rank PRIMARY KEY, name text);
INSERT INTO ranks VALUES (1, 'a'), (2, 'b'), (3, 'c');
-- Once it is copied:
BEGIN;
ALTER TABLE ranks DROP CONSTRAINT one_rank, REPLICA IDENTITY FULL;
UPDATE ranks SET id = id + 1;
ALTER TABLE ranks ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT;
COMMIT;
