"""Keeps every released Python name importable after it has moved. Nothing in brew-cdc itself uses these."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# A released name, and where it is now. A package takes its modules along. `module:name` is one name that was
# renamed or left its module; that module is spelled as it is called today.
MOVED = {
    "pipeline.checks": "pipeline.tools.check",
    "pipeline.compatibility": "pipeline.tools.schema",
    "pipeline.config.section": "pipeline.common.section",
    "pipeline.drafting": "pipeline.tools.init",
    "pipeline.embedded": "pipeline.demo.embedded",
    "pipeline.erasure": "pipeline.tools.erasure",
    "pipeline.erasure.stored": "pipeline.clickhouse.erasure.stored",
    "pipeline.events.registry": "pipeline.kafka.registry",
    "pipeline.events.usual": "pipeline.events.fast_path",
    "pipeline.files": "pipeline.common.files",
    "pipeline.http_client": "pipeline.common.http_client",
    "pipeline.logs": "pipeline.common.logs",
    "pipeline.metrics": "pipeline.worker.metrics",
    "pipeline.operations": "pipeline.tools.rebuild",
    "pipeline.operations.replay": "pipeline.tools.replay",
    "pipeline.operations.retry": "pipeline.tools.dlq",
    "pipeline.operations.shadow": "pipeline.worker.backfill",
    "pipeline.privacy.suppression": "pipeline.rows.suppression",
    "pipeline.pseudonym_look_up": "pipeline.tools.pseudonym",
    "pipeline.rows.express": "pipeline.rows.fast_path",
    "pipeline.sample": "pipeline.demo.sample",
    "pipeline.status": "pipeline.tools.status",
    "pipeline.tail": "pipeline.tools.tail",
    "pipeline.verify": "pipeline.tools.verify",
    "pipeline.verify.examination": "pipeline.tools.verify.comparison",
    "pipeline.verify.passage": "pipeline.tools.verify.catch_up",
    "pipeline.verify.worksheet": "pipeline.tools.verify.suspects",
    "pipeline.wording": "pipeline.common.wording",
    "pipeline.worker.backfill:Shadow": "pipeline.worker.backfill:Backfill",
    "pipeline.events.fast_path:Unusual": "pipeline.events.fast_path:NeedsSlowPath",
    "pipeline.events.fast_path:Usual": "pipeline.events.fast_path:OrdinaryChanges",
    "pipeline.events.fast_path:UsualReader": "pipeline.events.fast_path:FastReader",
    "pipeline.rows.fast_path:Express": "pipeline.rows.fast_path:FastPath",
    "pipeline.tools.check.report:Report": "pipeline.tools.check.report:CheckResults",
    "pipeline.tools.rebuild.rebuild:Report": "pipeline.tools.rebuild.rebuild:ShowProgress",
    "pipeline.tools.status.report:Report": "pipeline.tools.status.report:Status",
    "pipeline.tools.verify.catch_up:Passage": "pipeline.tools.verify.catch_up:CatchUp",
    "pipeline.tools.verify.comparison:Examination": "pipeline.tools.verify.comparison:Comparison",
    "pipeline.tools.verify.report:Report": "pipeline.tools.verify.report:Verdict",
    "pipeline.tools.verify.suspects:Worksheet": "pipeline.tools.verify.suspects:Suspects",
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("pipeline."):  # it is asked for every import of the process
            return None
        if old := max((old for old in MOVED if f"{name}.".startswith(f"{old}.")), key=len, default=None):
            new = importlib.import_module(MOVED[old] + name.removeprefix(old))
            # An old package stays a module of its own, or Python would look for its parts under the new name.
            is_package = hasattr(new, "__path__")
            return ModuleSpec(name, None if is_package else _Alias(new), is_package=is_package)
        if any(old.startswith(f"{name}:") for old in MOVED):
            spec = PathFinder.find_spec(name, path)
            assert spec and spec.loader
            spec.loader = _WithOldNames(spec.loader)
            return spec
        return None


class _Alias(Loader):
    """The old name gets the very same module, so its classes and its state exist once."""

    def __init__(self, new: ModuleType) -> None:
        self._new = new

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._new


class _WithOldNames(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def exec_module(self, module: ModuleType) -> None:
        def moved(name: str) -> Any:
            if new := MOVED.get(f"{module.__name__}:{name}"):
                return pkgutil.resolve_name(new)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = moved
        self._loader.exec_module(module)
