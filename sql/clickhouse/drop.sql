-- What a rebuild has replaced. SYNC waits for running queries, and then for the files to be gone.
DROP $kind IF EXISTS $name $on_cluster SYNC;
