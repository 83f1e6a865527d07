"""The queue before a model: requests that wait together are worked on together, in one thread."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

# A batch starts once no request has come for GAP seconds, or after this many such waits.
GAP, WAITS = 0.005, 20
# Characters. A batch takes no request that would bring it over this, so short ones end soon.
BATCH_SIZE = 20_000


@dataclass(eq=False)
class Job:
    """key: only jobs with an equal one share a batch."""

    key: Hashable
    size: int
    request: Any


class Batcher:
    """work: gives a result for each of several requests, in the `thread`."""

    def __init__(self, work: Callable[[list[Any]], list[Any]], thread: Executor) -> None:
        self.work, self.thread = work, thread
        self.waiting: dict[Job, asyncio.Future] = {}
        self._has_jobs = asyncio.Event()

    async def result(self, job: Job) -> Any:
        """If this is cancelled before the job's batch has begun, the job is never done."""
        self.waiting[job] = answer = asyncio.get_running_loop().create_future()
        self._has_jobs.set()
        try:
            return await answer
        finally:
            self.waiting.pop(job, None)

    async def run(self) -> None:
        while await self._has_jobs.wait():
            for _ in range(WAITS):
                count = len(self.waiting)
                await asyncio.sleep(GAP)
                if len(self.waiting) == count:
                    break
            await self._answer(self._take())
            if not self.waiting:
                self._has_jobs.clear()

    def _take(self) -> dict[Job, asyncio.Future]:
        """The oldest job, and those that fit with it."""
        batch, room, jobs = {}, BATCH_SIZE, list(self.waiting)
        for job in jobs:
            if job is jobs[0] or (job.key == jobs[0].key and job.size <= room):
                batch[job], room = self.waiting.pop(job), room - job.size
        return batch

    async def _answer(self, batch: dict[Job, asyncio.Future]) -> None:
        """A batch that fails is done again in halves, until the request at fault is alone."""
        jobs = [job for job, answer in batch.items() if not answer.cancelled()]
        if not jobs:
            return
        work = asyncio.wrap_future(self.thread.submit(self.work, [job.request for job in jobs]))
        await asyncio.wait([work])
        error = work.exception()
        if error and len(jobs) > 1:
            for half in jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]:
                await self._answer({job: batch[job] for job in half})
            return
        for n, answer in enumerate(map(batch.__getitem__, jobs)):
            if not answer.cancelled():
                answer.set_exception(error) if error else answer.set_result(work.result()[n])
