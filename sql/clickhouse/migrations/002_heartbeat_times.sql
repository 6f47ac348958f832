-- A heartbeat vouches only for the stored table that was live when it was recorded.
ALTER TABLE $cdc.heartbeats $on_cluster
ADD COLUMN IF NOT EXISTS recorded_at DateTime64(6, 'UTC') DEFAULT now64(6);
