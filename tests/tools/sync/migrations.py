"""Migrations, each of a table of its own, which $t stands for."""

from typing import NamedTuple

PLAIN = "CREATE TABLE $t (id int PRIMARY KEY, quantity int, email text, status varchar(9))"
PARTED = """
    CREATE TABLE $t (id int PRIMARY KEY, quantity int) PARTITION BY RANGE (id);
    CREATE TABLE $t_a PARTITION OF $t FOR VALUES FROM (0) TO (10); INSERT INTO $t VALUES (1, 1)
"""
MOODY = "CREATE TYPE $t_mood AS ENUM ('sad'); CREATE TABLE $t (id int PRIMARY KEY, moods $t_mood[])"
TIED = "CREATE TABLE $t (id int PRIMARY KEY, parent_id int REFERENCES indexed)"
RULES = {"id": "keep", "quantity": "keep", "email": "email", "status": "keep"}


class Migration(NamedTuple):
    ddl: str
    words: str  # "" if it is harmless
    repair: str = ""  # under --accept
    rules: dict | None = None  # how they then differ from RULES; None for a column that has no entry
    table: str = PLAIN


def renamed(old, new):
    return f"ALTER TABLE $t RENAME {old} TO {new};"


MIGRATIONS = {
    "indexed": Migration(
        "CREATE INDEX ON $t (quantity); COMMENT ON TABLE $t IS 'x'; GRANT SELECT ON $t TO PUBLIC; ANALYZE $t;"
        "ALTER TABLE $t ALTER quantity SET DEFAULT 1, ALTER quantity SET NOT NULL, REPLICA IDENTITY FULL",
        "",
    ),
    "longer_text": Migration("ALTER TABLE $t ALTER status TYPE text", ""),
    "new_label": Migration("ALTER TYPE $t_mood ADD VALUE 'glad'", "", table=MOODY),
    "new_partition": Migration(
        "CREATE TABLE $t_b PARTITION OF $t FOR VALUES FROM (10) TO (20)", "", table=PARTED
    ),
    "added": Migration(
        "ALTER TABLE $t ADD priority int DEFAULT 3, ADD full_name text",
        "the column priority is new, and has no rule; the column full_name is new, and has no rule",
        "fill",
        {"priority": "keep", "full_name": "hash"},
    ),
    "dropped": Migration(
        "ALTER TABLE $t DROP email", "the column email was dropped", "load", {"email": None}
    ),
    "renamed": Migration(
        renamed("email", "total"),
        "the column email was renamed to total",
        "compare",
        {"email": None, "total": "email"},
    ),
    "renamed_key": Migration(
        renamed("id", '"a ""b"" ${c}"'),
        'the column id was renamed to a "b" ${c}',
        "compare",
        {"id": None, 'a "b" ${c}': "keep"},
    ),
    "renamed_tie": Migration(
        renamed("parent_id", "owner"), "the column parent_id was renamed to owner", "compare", table=TIED
    ),
    "exchanged": Migration(
        renamed("email", "spare") + renamed("status", "email") + renamed("spare", "status"),
        "the column email was renamed to status; the column status was renamed to email",
        "load",
        {"email": "keep", "status": "email"},
    ),
    "displaced": Migration(
        "ALTER TABLE $t DROP status;" + renamed("email", "status"),
        "the column email was renamed to status",
        "load",
        {"email": None, "status": "email"},
    ),
    "vacated": Migration(
        renamed("status", "state")
        + "ALTER TABLE $t ADD status text DEFAULT 'a@example.com'; INSERT INTO $t VALUES (1)",
        "the column status was renamed to state; the column status is new, and has no rule",
        "load",
        {"state": "keep", "status": "email"},
    ),
    "added_again": Migration(
        "ALTER TABLE $t DROP status, ADD status text DEFAULT 'a@example.com'; INSERT INTO $t VALUES (1)",
        "the column status was dropped and added again",
        "load",
        {"status": "email"},
    ),
    "retyped": Migration(
        "ALTER TABLE $t ALTER quantity TYPE numeric(8,2) USING quantity / 100.0",
        "the column quantity has the type numeric(8,2) now",
        "load",
        {},
    ),
    "retyped_unfit": Migration(
        "ALTER TABLE $t ALTER email TYPE bigint USING 1",
        "the column email has the type bigint now",
        "load",
        {"email": "drop"},
    ),
    "same_type_using": Migration(
        "ALTER TABLE $t ALTER quantity TYPE int USING quantity * 2",
        "it was rewritten or truncated",
        "compare",
        {},
    ),
    "rekeyed": Migration(
        "ALTER TABLE $t DROP CONSTRAINT $t_pkey, ADD PRIMARY KEY (id, quantity)",
        "its key is now id, quantity",
        "load",
        {},
    ),
    "rekeyed_anew": Migration(
        "ALTER TABLE $t DROP CONSTRAINT $t_pkey, ADD UNIQUE (id), ADD uid uuid PRIMARY KEY",
        "the column uid is new, and has no rule; its key is now uid",
        "load",
        {"uid": "keep"},
    ),
    "key_made_again": Migration(
        "ALTER TABLE $t DROP CONSTRAINT $t_pkey; ALTER TABLE $t ADD PRIMARY KEY (id)",
        "its key may not have been unique for a while",
        "compare",
        {},
    ),
    "longer_key": Migration(
        "ALTER TABLE $t ALTER code TYPE varchar(20)",
        "",
        table="CREATE TABLE $t (code varchar(10) PRIMARY KEY)",
    ),
    "reindexed": Migration("REINDEX TABLE CONCURRENTLY $t", ""),
    "keyless": Migration(
        "ALTER TABLE $t REPLICA IDENTITY FULL, DROP CONSTRAINT $t_pkey", "it has no key any more", "load"
    ),
    "relabelled": Migration(
        "ALTER TYPE $t_mood RENAME VALUE 'sad' TO 'blue'",
        "a label of the enum in the column moods was renamed",
        "load",
        table=MOODY,
    ),
    "detached": Migration(
        "ALTER TABLE $t DETACH PARTITION $t_a", "the partition detached_a was detached", "load", table=PARTED
    ),
    "reattached": Migration(
        "ALTER TABLE $t DETACH PARTITION $t_a; ALTER TABLE $t ATTACH PARTITION $t_a DEFAULT",
        "the partition reattached_a was detached and attached again",
        "compare",
        table=PARTED,
    ),
    "attached": Migration(
        "CREATE TABLE $t_b (LIKE $t); INSERT INTO $t_b VALUES (11); ALTER TABLE $t ATTACH PARTITION $t_b DEFAULT",
        "the partition attached_b was attached",
        "compare",
        table=PARTED,
    ),
    "emptied": Migration(
        "TRUNCATE $t_a", "the partition emptied_a was rewritten or truncated", "compare", table=PARTED
    ),
    "moved": Migration(
        "ALTER TABLE $t RENAME TO clients", "the table public.moved was renamed to public.clients", "load", {}
    ),
    "moved_back": Migration(
        "ALTER TABLE $t RENAME TO away; ALTER TABLE away RENAME TO $t",
        "it had another name or owner for a while",
        "compare",
        {},
    ),
    "swapped": Migration(
        "ALTER TABLE $t RENAME TO $t_old; CREATE TABLE $t (LIKE $t_old INCLUDING ALL)",
        "another table has taken its name; it is not in the publication dbz_publication",
        "load",
        {},
    ),
    "republished": Migration(
        "ALTER PUBLICATION dbz_publication DROP TABLE $t; ALTER PUBLICATION dbz_publication ADD TABLE $t",
        "its place in the publication has changed, so changes may have been missed",
        "compare",
        {},
    ),
    "filtered": Migration(
        "ALTER PUBLICATION dbz_publication DROP TABLE $t;"
        "ALTER PUBLICATION dbz_publication ADD TABLE $t WHERE (id > 1)",
        "the publication dbz_publication leaves out some rows",
        "held",
    ),
    "unidentified": Migration(
        "ALTER TABLE $t REPLICA IDENTITY NOTHING",
        "the replica identity of public.unidentified lacks its key",
        "compare",
        {},
    ),
    "gone": Migration("DROP TABLE $t", "the table public.gone was dropped", "held"),
}


def migrate_all(source, stored=False):
    for name, migration in MIGRATIONS.items():
        source.sql(migration.table.replace("$t", name))
    source.init()
    source.connect()
    if stored:
        source.store()
    assert source.drift() == {}
    for name, migration in MIGRATIONS.items():
        source.sql(migration.ddl.replace("$t", name))
