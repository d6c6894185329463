"""Do something on every rank so that all go on together, or all raise.

Every step of a resume passes through `Ranks`. An exception never leaves one rank alone: it is sent
to the others in the collective that they are waiting in.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from dcp_inspect.errors import CheckpointError, UsageError
from dcp_inspect.training.conversation import Conversation, HeldCollective, guarded
from dcp_inspect.wording import describe_error, rank_list

Result = TypeVar("Result")
Answer = TypeVar("Answer")


class _Outcome(NamedTuple):
    """What a call gave. It is pickled early, since a failure inside a collective would hang."""

    pickled: bytes
    failed_rank: int | None = None


class Ranks:
    """A process group, or this process alone. The group's first rank is the leader."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank, self.count = 0, 1
        if dist.is_available() and dist.is_initialized():
            self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise UsageError("This rank is not in `process_group`. Call resume on its ranks only.")
        self._own_error: Exception | None = None

    def each(self, work: Callable[[], object]) -> None:
        """Call `work` on every rank."""
        self.agree(work, lambda _: None)

    def ask_leader(self, decide: Callable[[], Answer]) -> Answer:
        """Call `decide` on the leader, and give its answer to all."""
        return self.agree(lambda: None, lambda _: decide())

    def agree(self, work: Callable[[], Result], decide: Callable[[list[Result]], Answer]) -> Answer:
        """Every rank works, the leader decides from their results, and all get its answer."""
        if self.count == 1:
            return decide([work()])
        self._own_error = None
        leader = dist.get_global_rank(self.group or dist.group.WORLD, 0)  # type: ignore[arg-type]
        outcomes: list[Any] | None = [None] * self.count if self.rank == 0 else None
        dist.gather_object(self._attempt(work), outcomes, leader, self.group)
        answers: list[Any] = [None if outcomes is None else self._decision(outcomes, decide)]
        dist.broadcast_object_list(answers, leader, self.group)

        pickled, failed_rank = answers[0]
        if failed_rank == self.rank and self._own_error is not None:
            raise self._own_error
        answer: Answer = pickle.loads(pickled)
        if isinstance(answer, Exception) and failed_rank is not None:
            answer.add_note(f"This happened on rank {failed_rank}.")
            raise answer from self._own_error
        return answer

    def each_with_collectives(self, work: Callable[[], object]) -> None:
        """As `each`, for a user's code. No rank enters a collective that a failed one skipped."""
        if self.count == 1:
            work()
            return
        talk = Conversation(self.group, dist.constants.default_pg_timeout.total_seconds())

        def guarded_work() -> HeldCollective | None:
            with guarded(talk) as guard:
                work()
            return guard.stop

        def require_none_stopped(stops: list[HeldCollective | None]) -> None:
            for rank, stop in enumerate(stops):
                if stop is not None:
                    raise UsageError(
                        f"A Stateful of rank {rank} began a collective ({stop.operation}) that "
                        f"{rank_list(stop.absent)} did not join. check_state(state) tells which."
                    )

        self.ask_leader(talk.close)  # all have joined it by then
        self.agree(guarded_work, require_none_stopped)

    def _decision(self, outcomes: list[_Outcome], decide: Callable[[list[Any]], Any]) -> _Outcome:
        for outcome in outcomes:
            if outcome.failed_rank is not None:
                return outcome
        return self._attempt(lambda: decide([pickle.loads(one.pickled) for one in outcomes]))

    def _attempt(self, call: Callable[[], object]) -> _Outcome:
        try:
            return _Outcome(pickle.dumps(call()))
        except Exception as error:
            self._own_error = error
            return _Outcome(_pickled_error(error), self.rank)


def _pickled_error(error: Exception) -> bytes:
    """The error itself, unless it would not come through."""
    try:
        pickled = pickle.dumps(error)
        pickle.loads(pickled)
    except Exception:
        return pickle.dumps(CheckpointError(describe_error(error)))
    return pickled
