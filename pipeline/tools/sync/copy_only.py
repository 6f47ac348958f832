"""The part of a plan that `run` carries out by itself: what changes neither the config, Postgres nor Connect."""

from pipeline.clickhouse.server import Server
from pipeline.privacy.rules import reveals
from pipeline.rows.layout import rule_of
from pipeline.tools.sync import drift
from pipeline.tools.sync.plan import SyncPlan


def narrowed(plan: SyncPlan, server: Server, text: str) -> SyncPlan:
    """`text` is the config as it is written. The steps that are left out become advice, for the log.

    A table that the connector leaves out is marked as drifted, since no look at Postgres would show that.
    """
    found, seen = plan.found, plan.found.survey
    unsent = {name for work in plan.connectors for name in work.tables}
    if plan.troubles:  # Connect does not vouch for any table, so only its own rows can
        unsent |= {name for name in plan.steps if name in found.tables and not _has_had_rows(plan, name)}
    # Until `sync` steps over a change, the slot keeps all of them.
    unsent_now = {
        name for work in plan.connectors if work.kind not in ("create", "skip") for name in work.tables
    }
    marked = {name for name, baseline in seen.baselines.items() if baseline.doubt == "gap"}
    drift.mark_gap(server, found, unsent_now - marked)
    steps = {
        name: step
        for name, step in plan.steps.items()
        if step.action and name not in unsent and _is_ours(plan, name)
    }
    left = [
        f"{name}: {'; '.join(step.changes)}. {found.cure(name)}"
        for name, step in plan.steps.items()
        if name not in steps
    ]
    return SyncPlan(found, steps, text, seen.config, advice=[*left, *plan.troubles])


def _has_had_rows(plan: SyncPlan, name: str) -> bool:
    live = plan.found.survey.live(name)
    return bool(live and (live.wrapped or live.unwrapped or live.cuts))


def _is_ours(plan: SyncPlan, name: str) -> bool:
    seen, changes = plan.found.survey, plan.found.tables[name]
    live, shadow = seen.live(name), seen.stored[name].shadow
    if not (live and changes.config_fits) or changes.unsent or changes.moves:
        return False
    if shadow and not shadow.basis:  # a load would end the rebuild that somebody has begun
        return False
    # This worker's config may be an outdated one, and must not undo the hiding of a column.
    table = seen.config.tables[name]
    renamed = {old: new for new, entry in table.columns.items() for old in entry.was}
    rules = ((each.rule, rule_of(table, renamed.get(each.name, each.name))) for each in live.columns)
    return not any(str(rule) != stored and reveals(rule) for stored, rule in rules)
