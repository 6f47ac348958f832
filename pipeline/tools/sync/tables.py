"""Holds one table against its baseline and against the config, and says what changed in the user's words."""

from pipeline.config.tables import plain_topic
from pipeline.rows.layout import changes_source
from pipeline.source import keys, setup
from pipeline.source.catalog import Relation
from pipeline.source.fingerprint import Fingerprint
from pipeline.tools.sync.changes import Drift, Repair
from pipeline.tools.sync.columns import Columns
from pipeline.tools.sync.design import by_hand
from pipeline.tools.sync.survey import Survey, has_other_wal

_SEE_CHECK = "`brew-cdc check` says what to do."


def table_drift(survey: Survey, name: str) -> Drift:
    table, drift = survey.config.tables[name], Drift()
    baseline, now = survey.baselines.get(name), survey.fingerprints.get(name)
    if now is None:
        _gone(survey, name, drift)
        return drift
    before = baseline if baseline and (baseline.oid, baseline.system) == (now.oid, now.system) else None
    relation = survey.relations.get(now.source)  # None for a partition that is copied by itself
    _follow_name(survey, name, now, before, drift)
    if table.envelope != "outbox":
        if relation:
            Columns(survey, name, relation, before, drift).follow()
        if before:
            _follow_storage(survey, before, now, drift)
        elif baseline:
            _replaced(survey, name, baseline, now, drift)
    if (live := survey.live(name)) and changes_source(live, table):
        whither = "the direct source" if survey.config.postgres.direct else "Kafka"
        # The comparison comes later, since it needs a worker of the new source.
        drift.note(f"it is to move to {whither}", Repair.NOTHING)
        drift.moves = True
        return drift
    _follow_stream(survey, name, relation, drift)
    if baseline and not drift.unsent and table.envelope != "outbox":
        if baseline.doubt == "gap":
            drift.note("for a while, its changes were not sent", Repair.COMPARE)
        elif baseline.doubt == "differs":
            drift.note("a comparison found rows that differ", Repair.REWRITE)
        elif before and before.published != now.published:
            drift.note(
                "its place in the publication has changed, so changes may have been missed", Repair.COMPARE
            )
    if before and has_other_wal(before, now) and table.envelope != "outbox":
        _other_wal(survey, name, "Postgres has failed over or was restored", drift)
    return drift


def _gone(survey: Survey, name: str, drift: Drift) -> None:
    source = ".".join(survey.config.tables[name].source_table(name))
    drift.gone = True
    remove = "Its copy is kept. `brew-cdc sync --drop-gone` removes it, and its entry in the config."
    if name in survey.baselines:
        drift.note(f"the table {source} was dropped", cure=remove)
    else:
        settings = "source" if survey.config.postgres.direct else "source and topic"
        cure = f"If it was renamed, set {settings} in tables.{name}. If it was dropped: {remove}"
        drift.note(f"Postgres has no table {source}", cure=cure)


def _follow_name(
    survey: Survey, name: str, now: Fingerprint, before: Fingerprint | None, drift: Drift
) -> None:
    """The view keeps its name, on which queries, ties and the list of forgotten rows depend."""
    config, table = survey.config, survey.config.tables[name]
    if before and before.source != now.source:
        repair = Repair.NOTHING if table.envelope == "outbox" else Repair.RELOAD
        drift.note(f"the table {'.'.join(before.source)} was renamed to {'.'.join(now.source)}", repair)
    elif before and before.named != now.named and table.envelope != "outbox":
        drift.note("it had another name or owner for a while", Repair.COMPARE)
    if (old := table.source_table(name)) == now.source:
        return
    drift.edit.settings["source"] = ".".join(now.source)
    if config.postgres.direct:
        return
    if table.topic == plain_topic(config.topic_prefix, old):
        drift.edit.settings["topic"] = plain_topic(config.topic_prefix, now.source)
    elif table.envelope != "outbox":
        drift.cures.append(f"Its topic is not named after it. Set source and topic in tables.{name}.")


def _replaced(survey: Survey, name: str, baseline: Fingerprint, now: Fingerprint, drift: Drift) -> None:
    if baseline.system != now.system:
        _other_wal(
            survey, name, "it is in another Postgres cluster now, as after a restore or an upgrade", drift
        )
        return
    drift.note("another table has taken its name", Repair.REWRITE)
    rules = {column.name: column.rule for column in now.columns}
    for other, its in survey.baselines.items():
        if its.oid == now.oid and any(rules.get(c.name, c.rule) != c.rule for c in its.columns):
            drift.cures.append(f"That table was copied as {other}, under other rules. So {by_hand(name)}")


def _other_wal(survey: Survey, name: str, words: str, drift: Drift) -> None:
    """Its lsns may be lower than those of stored or unread events, so a row that is equal now could never change."""
    cure = (
        "Its new changes would lose to the old ones, and a load would end its history. Stop the workers, run "
        "`brew-cdc restored`, start them, and run `brew-cdc sync` again."
    )
    live, drift.ahead = survey.live(name), name in survey.ahead
    drift.note(words, Repair.REWRITE, cure if drift.ahead and live and live.history else "")


def _follow_storage(survey: Survey, before: Fingerprint, now: Fingerprint, drift: Drift) -> None:
    explained = drift.repair >= Repair.REWRITE  # a new type rewrites every partition
    for oid, part in before.parts.items():
        what = "it" if oid == now.oid else f"the partition {part.name}"
        if oid not in now.parts:
            drift.note(f"{what} was {'detached' if oid in survey.names else 'dropped'}", Repair.REWRITE)
        elif now.parts[oid].attached != part.attached:
            drift.note(f"{what} was detached and attached again", Repair.COMPARE)
        elif now.parts[oid].file != part.file and not explained:
            drift.note(f"{what} was rewritten or truncated", Repair.COMPARE)
    for oid, part in now.parts.items():
        if oid not in before.parts and oid not in survey.empty_parts:
            drift.note(f"the partition {part.name} was attached", Repair.COMPARE)


def _follow_stream(survey: Survey, name: str, relation: Relation | None, drift: Drift) -> None:
    """What keeps changes from being sent. A table that is yet to be set up has no drift by it."""
    table, publication = survey.config.tables[name], survey.config.publication
    if not (survey.live(name) or name in survey.baselines):
        return
    said = len(drift.words)
    repair = Repair.NOTHING if table.envelope == "outbox" else Repair.COMPARE
    is_unpublished = survey.fingerprints[name].source in survey.unpublished
    drift.uncaptured = name in survey.slotless or is_unpublished or bool(relation and relation.unlogged)
    if name in survey.slotless:
        drift.note("its replication slot is lost", repair)
    if is_unpublished:
        drift.note(f"it is not in the publication {publication}", repair)
    elif table.envelope == "outbox":
        pass
    elif not survey.every_action:
        drift.note(f"the publication {publication} leaves out some kinds of change", repair, _SEE_CHECK)
        drift.uncaptured = True
    elif relation and (left_out := setup.left_out(relation, table, publication)):
        drift.note(f"the publication {publication} leaves out {left_out}", repair, _SEE_CHECK)
        narrowings = (each for each in relation.narrowings if each.publication == publication)
        drift.uncaptured |= any(each.filtered_by is not None for each in narrowings)
    elif relation and not drift.key and (lacking := setup.unidentified(relation, table, publication)):
        fault = "lacks its key" if table.key else "is not FULL"
        drift.note(f"the replica identity of {keys.listed(lacking)} {fault}", repair)
    if relation and relation.unlogged:
        drift.note(f"{keys.listed(relation.unlogged)} is unlogged", repair, _SEE_CHECK)
    drift.unsent = len(drift.words) > said
