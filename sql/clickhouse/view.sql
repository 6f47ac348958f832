CREATE OR REPLACE VIEW $name $on_cluster $columns
$rights
AS ($query)
COMMENT $comment;
