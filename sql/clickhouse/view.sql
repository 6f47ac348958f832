-- It runs with the worker's rights, so analysts need none on the tables behind it.
CREATE OR REPLACE VIEW $name $on_cluster $columns
DEFINER = CURRENT_USER SQL SECURITY DEFINER
AS ($query)
COMMENT $comment;
