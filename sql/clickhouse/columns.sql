-- Adds and widens columns. Nothing is ever dropped or narrowed.
ALTER TABLE $name $on_cluster $changes;
