"""A worker whose last steps hang still ends, and says how its run went."""

from tests.support.events import customer, event

HANGING = """
import asyncio
from agents import wiring
from pipeline.commands.main import main
from pipeline.worker.worker import Worker

wiring.SHUTDOWN_SECONDS = 0.1
Worker.close = lambda self: asyncio.Event().wait()
main()
"""


def test_a_halt_gives_exit_code_3_also_when_the_shutdown_times_out(site):
    columns = site.table()["columns"]
    site.produce([event("c", customer(1))])
    site.run()
    columns["status"]["rule"] = "hash"
    worker = site.start("run", "--until-idle", program=("-c", HANGING))
    assert worker.wait() == 3
    assert "A server does not answer" in worker.log
