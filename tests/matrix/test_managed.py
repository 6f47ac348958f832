"""A plain Postgres with the roles of each managed service, used with no superuser."""

from dataclasses import replace

from stack import fetch
from stack.postgres import PASSWORD, Postgres
from tests.matrix.releases import OTHERS
from tests.matrix.walkthrough import walkthrough

MARKERS = ["rds_replication", "cloudsqlsuperuser", "azure_pg_admin"]


def test_the_admin_can_run_what_is_printed_and_then_everything(tmp_path, clickhouse, kafka, connect):
    python, postgres, _ = OTHERS["managed"]
    with (
        Postgres(version=postgres) as source,
        walkthrough(tmp_path, clickhouse, kafka, source, connect, python=fetch.python(python)) as user,
    ):
        service, user.database = user.database, replace(user.database, user="admin")
        service.execute(f"""
            CREATE ROLE admin LOGIN CREATEROLE REPLICATION PASSWORD '{PASSWORD}';
            ALTER DATABASE {service.name} OWNER TO admin
        """)
        user.environment["BREW_CDC_POSTGRES"] = user.database.dsn
        user.init()
        for marker in MARKERS:
            service.execute(f"CREATE ROLE {marker}; GRANT {marker} TO admin WITH ADMIN OPTION")
            reader = replace(service, user=f"reader_{marker}")
            user.database.execute(user.command("init", "--role", reader.user).stdout)
            user.database.execute(f"ALTER ROLE {reader.user} PASSWORD '{PASSWORD}'")
            user.environment["BREW_CDC_POSTGRES"] = reader.dsn
            user.command("check", "--only", "postgres")
            user.environment["BREW_CDC_POSTGRES"] = user.database.dsn
            service.execute(f"DROP ROLE {marker}")

        user.load()
        user.follow()
        user.forget()
        user.migrate()
        user.verify()
