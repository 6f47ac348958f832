"""The pool, on real threads."""

import asyncio
import threading
from functools import partial

from pipeline.worker.threads import Pool


def test_a_job_that_outlasts_the_patience_holds_up_no_other():
    async def scenario():
        pool, released, slow = Pool("test", 1, 0.01), threading.Event(), []
        hanging = asyncio.create_task(pool.run(lambda: released.wait(60), lambda: slow.append(True)))
        await asyncio.sleep(0)
        await pool.run(released.set)
        return await hanging, slow

    assert asyncio.run(scenario()) == (True, [True])


def test_a_queued_job_begins_while_the_event_loop_is_held_up():
    async def scenario():
        pool, first_may_end, second_began = Pool("test", 1, 60), threading.Event(), threading.Event()
        both = asyncio.gather(pool.run(first_may_end.wait), pool.run(second_began.set))
        await asyncio.sleep(0)
        first_may_end.set()
        began = second_began.wait(60)
        await both
        return began

    assert asyncio.run(scenario())


def test_time_in_the_queue_is_not_held_against_a_job_and_each_runs_once():
    async def scenario():
        pool, released, ran, slow = Pool("test", 1, 0.5), threading.Event(), [], []
        jobs = [lambda: released.wait(60), lambda: ran.append(1), lambda: ran.append(2), released.set]
        await asyncio.gather(*(pool.run(job, partial(slow.append, place)) for place, job in enumerate(jobs)))
        return ran, slow, pool.busy_seconds

    assert asyncio.run(scenario()) == ([1, 2], [0], 0)
