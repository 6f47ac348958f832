"""Postgres types, how Debezium encodes them, and how ClickHouse stores them. No I/O."""
