"""From Kafka records to changes, and the order of those changes."""
