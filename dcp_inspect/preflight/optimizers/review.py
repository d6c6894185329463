"""Put the reviews of optimizers and schedulers together. `unmatched/review.py` calls this."""

from __future__ import annotations

from collections.abc import Iterator

from dcp_inspect.findings import Severity
from dcp_inspect.keys.optimizer_keys import BASE_RATES, is_flat_option
from dcp_inspect.preflight.load import Explained, Load, explained
from dcp_inspect.preflight.optimizers.groups import review_groups
from dcp_inspect.preflight.optimizers.order import SavedOrder, review_order
from dcp_inspect.preflight.optimizers.pairing import AS_SAVED, Optimizers
from dcp_inspect.preflight.optimizers.state import review_state
from dcp_inspect.wording import counted, quoted, some

# Entries of LambdaLR, CosineAnnealingWarmRestarts and CyclicLR. These compute each rate from the
# saved base rates, while torch's other schedulers scale the present rate.
_SIGNS_OF_USING_BASE_RATES = ("lr_lambdas", "T_0", "max_lrs")


def review_optimizers(load: Load, with_groups: bool) -> Iterator[Explained]:
    """`load` has the found rename applied, so that a wrapper is not taken for lost state."""
    optimizers, saved_order = Optimizers(load), SavedOrder(load)
    for prefix in optimizers.prefixes:
        if prefix not in optimizers.origins:
            yield from _review_unpaired(optimizers, prefix)
        optimizer = optimizers.paired(prefix)
        if optimizer is None:
            continue
        yield from review_state(optimizer)
        if not with_groups:
            continue
        findings = [*review_order(optimizer, saved_order), *review_groups(optimizer)]
        # Groups that are refused say more than each of their missing or unread options.
        options = []
        if any(finding.severity == "error" for finding in findings):
            options += optimizers.missing_options.get(prefix, [])
            options += optimizers.unread_options.get(prefix, [])
        for finding in findings:
            yield Explained(finding, options)
    yield from _review_schedulers(load)


def _review_unpaired(optimizers: Optimizers, prefix: str) -> Iterator[Explained]:
    """An optimizer that gets no saved options, while some saved options go to no optimizer."""
    wanted, spare = optimizers.missing_options.get(prefix), optimizers.spare_options
    if not wanted or not spare:
        return
    saved = spare.get(prefix) or next(iter(spare.values()))
    is_flat = all(map(is_flat_option, saved))
    if is_flat != all(map(is_flat_option, wanted)):
        flat_side, other_side = ("checkpoint", "target") if is_flat else ("target", "checkpoint")
        message = (
            f"The {flat_side} has an optimizer's options for each parameter, and the {other_side} "
            f"for each group. So nothing reads {some(saved, 2)}, and nothing fills "
            f"{some(wanted, 2)}."
        )
        fix = (
            f"Get and set the optimizer's state with "
            f"options=StateDictOptions(flatten_optimizer_state_dict={is_flat}), as it was saved."
        )
        yield explained("parameter-group-mismatch", message, fix, wanted + saved)
        return
    state = optimizers.state_keys(prefix)
    if prefix in spare or any(key in optimizers.load.source for key in state):
        return
    message = (
        f"The checkpoint has nothing for the optimizer {quoted(prefix[:-1])}, and nothing reads "
        f"the saved optimizer {some(optimizers.spare_names)}. A partial load would start it afresh."
    )
    fix = "Give it the name that it was saved under. If it is new, remove it from the target."
    yield explained("key-missing", message, fix, wanted + state)


def _review_schedulers(load: Load) -> Iterator[Explained]:
    """A scheduler lists a rate for each group by position, however the optimizer finds its own."""
    for key in load.matched:
        if not key.endswith(BASE_RATES):
            continue
        wanted, saved = load.wanted[key].value, load.objects.get(load.source[key])
        if not isinstance(wanted, list) or not isinstance(saved, list) or wanted == saved:
            continue
        if len(wanted) != len(saved):
            what = f"{counted(len(saved), 'group')}, and the optimizer now has {len(wanted):,}"
        elif sorted(map(str, wanted)) == sorted(map(str, saved)):
            what = "the groups in another order"
        else:
            continue
        scheduler = key.removesuffix(BASE_RATES)
        uses_them = any(scheduler + sign in load.wanted for sign in _SIGNS_OF_USING_BASE_RATES)
        severity: Severity = "error" if uses_them else "warning"
        message = (
            f"The scheduler's {quoted(key)} was saved for {what}. A step that uses those rates "
            "raises, or gives a group the wrong one."
        )
        yield explained("parameter-group-mismatch", message, AS_SAVED, [key], severity)
