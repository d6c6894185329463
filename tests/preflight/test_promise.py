"""OK means that the job resumes. Seeded pairs of jobs, with a real load and step as the judge."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests import versions
from tests.preflight.support import codes, edited, saved
from tests.preflight.training import OPTIMIZERS, Job, Variant

SEEDS = (*range(20), 45, 80, 107, 147)  # the last ones have rare ties and empty groups
PARTS = Variant.groups[0]
FLAGS = ("tied", "fused", "stacked", "table", "extra", "scheduled")


def grouping(rng):
    parts = [
        part for part in rng.sample(PARTS, len(PARTS)) if part != "second" or rng.random() < 0.9
    ]
    cuts = sorted(rng.choices(range(1, len(parts) + 1), k=rng.randrange(3)))
    return tuple(tuple(parts[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True))


def mutated(rng, variant):
    flag = rng.choice(FLAGS)
    changes = [
        {flag: not getattr(variant, flag)},
        {flag: not getattr(variant, flag)},
        {flag: not getattr(variant, flag)},
        {"groups": grouping(rng)},
        {"groups": variant.groups[::-1] if all(variant.groups) else variant.groups},
        {"optimizer": rng.choice([*OPTIMIZERS])},
        {rng.choice(["frozen", "unused"]): tuple(rng.sample(PARTS[2:], rng.randrange(2)))},
    ]
    return replace(variant, **rng.choice(changes))


def pairs(seed):
    rng = random.Random(seed)
    variant = Variant(rng.choice(["named", "named", "flat", "numbered"]), groups=grouping(rng))
    for _ in range(rng.randrange(3)):
        variant = mutated(rng, variant)
    yield replace(variant, stepped=True)
    for changes in (0, 1, 1, 1, 2):
        target = variant
        for _ in range(changes):
            target = mutated(rng, target)
        meta = rng.random() < 0.25 and not versions.TORCH_2_6
        stepped = rng.random() < (0.9 if variant.form == "numbered" else 0.2)
        yield replace(
            target,
            meta=meta,
            stepped=stepped,
            partial=rng.random() < 0.3,
            stateful=rng.random() < 0.6,
        )


def predicted(ckpt, variant):
    job = Job(variant, allocated=False)
    return ckpt.preflight(job.target(), planner=job.planner(), made_from=job)


def verdicts(seed, folder):
    """Yields each code that was rightly given. Asserts that no verdict is wrong."""
    torch.manual_seed(seed)
    first, *targets = pairs(seed)
    saver = Job(first)
    ckpt = saved({"job": saver}, folder / f"{seed}")
    for number, variant in enumerate(targets):
        report, wrong = predicted(ckpt, variant), Job(variant).resume(ckpt, saver)
        case = (seed, first, variant, wrong, report)
        loud = report.findings[report.findings.severity != "info"]
        text = " ".join([*loud.key.dropna(), *loud.message])
        if not wrong:
            # State that is on meta has no value to keep, unlike that of the job that is judged.
            afresh = (
                {"parameter-state-missing", "parameter-state-partial"} if variant.meta else set()
            )
            assert report.ok or (variant.partial and codes(report) <= afresh), case
        elif report.ok:
            # Without names, nothing shows that two parameters of one shape changed places.
            assert "saved order" in str(report.not_checked) and isinstance(wrong, set), case
        elif isinstance(wrong, set):
            parts = {name.partition(".")[0] for name in wrong}
            assert any(part in text for part in parts) or "job.optim." in text, case
        yield from [report.ok, *codes(report), *codes(report, "warning")]
        if report.edit:
            copy = edited(ckpt, report, folder / f"{seed}-{number}")
            after, wrong = predicted(copy, variant), Job(variant).resume(copy, saver)
            assert not (after.ok and wrong), (*case, after, wrong)
            # Numbered state is not linked to names, and so is not converted.
            only_layout = replace(first, fused=variant.fused, stacked=variant.stacked)
            if (
                variant.form != "numbered"
                and not Job(replace(variant, fused=first.fused, stacked=first.stacked)).resume(
                    ckpt, saver
                )
                and all(
                    getattr(only_layout, n) == getattr(variant, n)
                    for n in ("groups", "frozen", "unused")
                )
            ):
                assert after.ok and not wrong, (*case, after, wrong)
                yield "cured"


@pytest.mark.filterwarnings("ignore")
def test_ok_exactly_when_the_job_resumes(tmp_path):
    seen = Counter(code for seed in SEEDS for code in verdicts(seed, tmp_path))
    assert min(seen[True], seen[False]) > 40 and seen["cured"] > 3, seen
    kinds = {"tied-conflict", "parameter-group-mismatch", "weights-fused", "weights-stacked"}
    assert kinds | {"keys-unread", "key-missing"} < set(seen)
