"""Rules, pseudonyms and erasure."""
