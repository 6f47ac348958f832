"""A connection to ClickHouse that lets a test step in between two statements."""

from pipeline.clickhouse.server import Server


class Killed(Exception):
    pass


class Intercepted(Server):
    """Calls `before` with each statement that changes something and contains `only`. It may return another to run."""

    def __init__(self, settings, before, only=""):
        super().__init__(settings)
        self.before, self.only = before, only

    def execute(self, sql, data=None, **settings):
        if self.only in sql:
            sql = self.before(sql) or sql
        super().execute(sql, data, **settings)
