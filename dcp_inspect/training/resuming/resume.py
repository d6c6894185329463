"""`di.resume`: load the newest sound step of a run, and fall back on all ranks together.

Every rank runs this code. The leader finds and judges the steps (`search`), each rank reads its
`share` into the `target`, and `ranks` carries the results and errors between them.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

import torch.distributed as dist

from dcp_inspect.errors import DamageError, UsageError
from dcp_inspect.findings import Finding
from dcp_inspect.keys.selecting import Keys
from dcp_inspect.runs import first_launch
from dcp_inspect.runs.followed import exclusion
from dcp_inspect.storage.paths import PathLike, store_at
from dcp_inspect.storage.store import Store
from dcp_inspect.training.resuming import measuring, views
from dcp_inspect.training.resuming.fit import JointFit, joint_fit
from dcp_inspect.training.resuming.ranks import Ranks
from dcp_inspect.training.resuming.result import Resumed
from dcp_inspect.training.resuming.search import Offer, Search
from dcp_inspect.training.resuming.share import Share
from dcp_inspect.training.resuming.target import Target
from dcp_inspect.values.reader import Reader
from dcp_inspect.wording import quoted

_WIPED = (
    "A step was loaded in part and taken out again, so the tensors of `state` now hold NaN. Build "
    "the model anew before you train it."
)


def resume(
    state: MutableMapping[str, Any],
    run_dir: PathLike,
    *,
    max_back: int | None = 3,
    exclude: Keys = None,
    trust: bool = False,
    process_group: dist.ProcessGroup | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Resumed:
    """Load the newest sound step of a run into `state`, on any mesh. Call it on every rank.

        found = di.resume({"model": model, "optim": optimizer}, "run")
        first_step = (found.step or 0) + 1

    Each rank reads and verifies its own share. If a step is damaged or unsound, all ranks go to
    the one before, with a warning. If no save ever finished, `state` is left alone and `.step` is
    None. Anything else raises on all ranks: a storage error, a checkpoint that does not fit, or a
    run with no sound step.

    Args:
        state: What you would give to `dcp.load`. An optimizer in it may be fresh.
        run_dir: The folder or URL that the run saves into. It need not exist yet.
        max_back: How many saves may be passed over. None allows any number.
        exclude: Keys that training does not need, as globs or compiled regexes. They are loaded
            if the step has them. Neither their values nor their absence count against it.
        trust: Let torch unpickle objects as they are stored. Otherwise one that needs a class of
            another library is refused.
        process_group: The ranks that call it, if those are not all.
        storage_options: For fsspec.
    """
    ranks = Ranks(process_group)
    job = _Job(ranks, trust)
    ranks.each(lambda: job.set_up(state, run_dir, max_back, exclude, storage_options))
    try:
        found, messages = job.run()
    except BaseException as error:
        job.target.give_up()
        if job.target.was_wiped:
            error.add_note(_WIPED)
        raise
    for message in messages:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return found


class _Job:
    """One rank's part in one resume. Only the leader has a `search`."""

    root: Store
    target: Target
    search: Search

    def __init__(self, ranks: Ranks, trust: bool) -> None:
        self.ranks, self._trust = ranks, trust

    def set_up(
        self,
        state: MutableMapping[str, Any],
        run_dir: PathLike,
        max_back: int | None,
        exclude: Keys,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        if not isinstance(state, MutableMapping) or not state:
            given = "an empty one" if isinstance(state, MutableMapping) else type(state).__name__
            raise UsageError(
                f"`state` is a dict such as {{'model': model, 'optim': optimizer}}, not {given}."
            )
        if max_back is not None and (not isinstance(max_back, int) or max_back < 0):
            raise UsageError(f"`max_back` is a count from 0 up, or None, not {quoted(max_back)}.")
        self.root = store_at(run_dir, storage_options)
        self.target = Target(state, exclusion(exclude) or (lambda _: False))
        if self.ranks.rank == 0:
            self.search = Search(self.root, exclude, max_back)

    def run(self) -> tuple[Resumed, list[str]]:
        """Gives the result, and the warnings."""
        self._compare_views()
        while True:
            offer = self.ranks.ask_leader(lambda: self.search.next_offer())
            if offer is None:
                return self.ranks.ask_leader(lambda: self.search.result(is_found=False))
            if offer.is_measured and not self._is_sound():
                continue
            result = self._load(offer)
            if result is not None:
                return result
            self.ranks.each(self.target.take_out_step)

    def _compare_views(self) -> None:
        """One rank of each other node lists the run too."""

        def first_of_each(viewpoints: list[tuple[str, str]]) -> set[int]:
            return {viewpoints.index(viewpoint) for viewpoint in set(viewpoints)}

        def newest_step() -> int:
            if self.ranks.rank == 0:
                return views.newest_step(self.search.run)
            is_asked = self.ranks.rank in asked
            return views.newest_step(first_launch.run_in(self.root) if is_asked else None)

        asked = self.ranks.agree(lambda: views.viewpoint(self.root), first_of_each)
        if len(asked) > 1:
            self.ranks.agree(newest_step, partial(views.require_leader_sees_newest, self.root))

    def _load(self, offer: Offer) -> tuple[Resumed, list[str]] | None:
        """None if the step is rejected."""
        self.target.take(self.ranks)
        share = Share(self.target, self.ranks, self._trust)
        fit = self.ranks.agree(
            lambda: share.plan(self._readers(offer)), lambda fits: joint_fit(fits, offer.parts)
        )
        if fit.misfit is not None:
            # A step that lacks its optimizer does not fit either, but that is the step's fault.
            if self.ranks.ask_leader(lambda: self.search.reject_if_garbled()):
                return None
            if not offer.is_measured and not self._is_sound():
                return None
            self.ranks.each(lambda: self._raise_misfit(offer, share, fit))

        if self.ranks.agree(lambda: self._read(offer, share), self._reject_damaged):
            return None
        if not offer.is_measured:
            self._measure(offer, share)
            if not self._is_sound():
                return None
        result = self.ranks.ask_leader(lambda: self.search.result(True, fit.warning))
        self.target.accept(self.ranks, share.values, share.planner.objects)
        return result

    def _readers(self, offer: Offer) -> dict[str, Reader]:
        rank = self.ranks.rank
        return {
            name: views.reader_on_this_rank(part, self.root, rank)
            for name, part in offer.parts.items()
        }

    def _raise_misfit(self, offer: Offer, share: Share, fit: JointFit) -> None:
        if self.ranks.rank == fit.rank:
            what = f"{quoted(offer.location)} does not fit the state, so it was not loaded."
            raise UsageError(f"{what} {fit.misfit}{share.explanation()}")

    def _read(self, offer: Offer, share: Share) -> dict[str, list[Finding]]:
        """Gives the damage that this rank met."""
        share.keep_old_values()
        for name, reader in share.readers.items():
            try:
                share.read(name)
            except DamageError as error:
                views.require_same_files(offer.parts[name].reader, reader, self.ranks.rank)
                return {name: [Finding("error", error.code, str(error), "")]}
        return {}

    def _reject_damaged(self, by_rank: list[dict[str, list[Finding]]]) -> bool:
        return any(self.search.reject(damage) for damage in by_rank if damage)

    def _is_sound(self) -> bool:
        """The leader's verdict on the candidate, for which the step before must be measured."""
        before = self.ranks.ask_leader(lambda: self.search.offer_step_before())
        if before is not None:
            self._measure(before, None)
        return self.ranks.ask_leader(lambda: self.search.judge())

    def _measure(self, offer: Offer, share: Share | None) -> None:
        """The leader gets the measures. `share` is what this rank has loaded of that step."""
        readers = {name: part.reader for name, part in offer.parts.items()}
        collected = measuring.Collected(readers)
        hands = self.ranks.agree(lambda: measuring.measure_loaded(share), collected.add_loaded)

        def measure_hand() -> measuring.Surveys:
            own_readers = share.readers if share else self._readers(offer)
            return measuring.measure_stored(own_readers, hands[self.ranks.rank])

        def take(surveys: list[measuring.Surveys]) -> None:
            collected.add_stored(surveys)
            self.search.take_measures(offer, collected.shards, collected.damage)

        self.ranks.agree(measure_hand, take)
