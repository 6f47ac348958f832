"""Connects to Postgres, and words its errors: psycopg's own text may quote a password or a row."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from pipeline.errors import BadUsage, Unavailable


@contextmanager
def postgres_connection(dsn: str) -> Iterator[psycopg.Connection]:
    """In autocommit mode. A psycopg error that leaves the block becomes a message with a fix."""
    try:
        connection = psycopg.connect(dsn, autocommit=True, connect_timeout=10, client_encoding="utf8")
    except psycopg.ProgrammingError:
        raise BadUsage("postgres.dsn is not valid. Write it as postgresql://user:password@host/db.") from None
    except psycopg.OperationalError:
        raise Unavailable(
            "Cannot connect to Postgres. Check that it is up, and the address and login in postgres.dsn."
        ) from None
    try:
        with connection:
            yield connection
    except psycopg.errors.InsufficientPrivilege as error:  # its text names objects, not values
        raise BadUsage(
            f"Postgres refuses the user in postgres.dsn: {error.diag.message_primary}. Grant it that right."
        ) from None
    except psycopg.Error as error:
        raise Unavailable(
            f"A query to Postgres failed ({type(error).__name__}). The server's log has the cause."
        ) from None
