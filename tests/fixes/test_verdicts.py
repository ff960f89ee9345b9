import math
import random

import pytest

from spdiag.analyzers.report import Range
from spdiag.fixes.apply import FixReport
from spdiag.fixes.trial import Proof, Skipped, Trial
from spdiag.fixes.verdicts import judge, nearly_shown, paired_gain
from spdiag.text import fixes as wording


def timings(generator, gain, pairs=6, noise=0.03):
    """Pairs with a known gain, on a machine whose speed drifts far more than the gain."""
    drift = [generator.uniform(50, 150) for _ in range(pairs)]
    return [[ms * share * generator.lognormvariate(0, noise) for ms in drift] for share in (1, 1 - gain)]


def trial(gain, difference=0.0, dtype="float32", **fields):
    return Trial(*timings(random.Random(0), gain, noise=0.002), difference, dtype, **fields)


@pytest.mark.parametrize("pairs", [2, 4, 6, 9, 20, 40])
def test_the_interval_holds_the_true_gain_99_times_in_100(pairs):
    generator = random.Random(pairs)
    gains = [paired_gain(*timings(generator, 0.2, pairs)) for _ in range(1500)]
    assert 0.983 < sum(gain.low <= 0.2 <= gain.high for gain in gains) / len(gains) < 0.998


def test_a_fix_that_does_nothing_is_not_sold_as_a_gain():
    generator = random.Random(1)
    verdicts = [judge("flash", Trial(*timings(generator, 0.0), 0.0, "float32")).verdict for _ in range(1000)]
    assert verdicts.count("kept") <= 5


def kept_share(gain, second_look):
    """Of 1,000 loops of 30 steps, whose steps vary by 1%."""
    generator, kept = random.Random(2), 0
    for _ in range(1000):
        baseline, fixed = timings(generator, gain, 8, 0.01)
        if second_look and nearly_shown(baseline, fixed):
            more = timings(generator, gain, 8, 0.01)
            baseline, fixed = baseline + more[0], fixed + more[1]
        kept += judge("remove-sync", Trial(baseline, fixed, 0.0, "float32")).verdict == "kept"
    return kept / 1000


def test_a_second_look_finds_small_gains_and_does_not_invent_them():
    assert kept_share(0.02, False) < 0.45 and kept_share(0.02, True) > 0.65
    assert kept_share(0.0, True) <= 0.005


@pytest.mark.parametrize(
    ("fix", "tried", "verdict"),
    [
        ("flash", trial(0.3, 1e-6), "kept"),
        ("remove-sync", trial(0.014), "kept"),
        ("flash", trial(0.0), "no-gain"),
        ("flash", trial(-0.1), "slower"),
        ("flash", trial(0.9, 0.01), "changed-output"),
        ("flash", trial(0.9, 0.005, "bfloat16"), "kept"),
        ("flash", trial(0.9, 0.03, "bfloat16", sensitivity=0.002), "changed-output"),
        ("remove-sync", trial(0.9, 1e-9), "changed-output"),
        ("remove-sync", trial(0.9, 0.005, "bfloat16", change=0.0), "kept"),
        ("fp8", trial(0.2, 0.2), "kept"),
        ("flash", trial(0.9, 0.01, noise=0.008), "kept"),
        ("flash", trial(0.9, 0.07, "bfloat16", sensitivity=0.057), "kept"),
        ("flash", trial(0.9, 1.3, sensitivity=1.3), "changed-output"),
        ("flash", trial(0.9, math.nan), "changed-output"),
        ("flash", trial(0.9, timings_count=False), "no-gain"),
        ("flash", Trial([10.0], [1.0], 0.0, "float32"), "no-gain"),
        ("mask-padding", trial(-0.1, 1e-7, baseline_difference=0.01), "kept"),
        ("mask-padding", trial(0.1, 0.01, baseline_difference=0.01), "changed-output"),
        ("compile", Skipped("It crashed.", crashed=True), "not-applicable"),
    ],
)
def test_verdicts(fix, tried, verdict):
    assert judge(fix, tried).verdict == verdict


def test_ranks_that_share_a_gpu_report_no_timing():
    outcome = judge("flash", trial(0.5, timings_count=False))
    assert (outcome.measured, outcome.baseline_ms, outcome.fixed_ms) == (None, None, None)


@pytest.mark.parametrize(("fixed_ms", "disagrees"), [(62, True), (73, False), (80, False), (95, True)])
def test_a_whole_run_that_contradicts_the_trials_says_so(fixed_ms, disagrees):
    proof = Proof("final latents", 0.0, None, None, 3000, 30 * fixed_ms, 100, fixed_ms)
    lines = wording.proof(FixReport("run", "measured", [], Range(0.21, 0.24, 0.26), proof=proof))
    assert (f"saved {100 - fixed_ms}.0%, which disagrees" in lines[-1]) == disagrees
