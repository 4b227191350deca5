"""Jobs, and the loop that takes them through an engine."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from samebits.engine.engine import Engine
from samebits.engine.sequence import Sequence

Output = TypeVar("Output", covariant=True)

_LOOKAHEAD = 16  # results that may wait for an earlier one, as a multiple of max_num_seqs


class Job(Protocol[Output]):
    """Some sequences that give one result."""

    @property
    def sequences(self) -> Iterable[Sequence]:
        """Those that it has now. Adding them to an engine starts the job, and removing them abandons it."""

    @property
    def finished(self) -> bool: ...

    def output(self) -> Output: ...


def drive(
    engine: Engine, lock: AbstractContextManager[Any], jobs: Iterable[Job[Output]], partial_results: bool = False
) -> Iterator[Output]:
    """Results in the order of the jobs, which are read only as the engine has room for them.

    Several threads may drive one engine under one lock. A step by any of them serves the jobs of all.
    """
    source, pending, batch = iter(jobs), deque[Job[Output]](), engine.sizing.step.sequences
    try:
        while True:
            with lock:
                while not pending or (len(engine.scheduler.waiting) < 2 * batch and len(pending) < _LOOKAHEAD * batch):
                    if (job := next(source, None)) is None:
                        break
                    pending.append(job)
                    for sequence in job.sequences:
                        engine.add(sequence)
                if not pending:
                    return
                if not pending[0].finished:
                    engine.step()
                if not (pending[0].finished or partial_results):
                    continue
                output = (pending.popleft() if pending[0].finished else pending[0]).output()
            yield output
    finally:
        with lock:
            engine.abandon(sequence for job in pending for sequence in job.sequences)
