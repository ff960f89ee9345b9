"""Valid JSON with missing or senseless events gives a consistent report or a one-line refusal, never a crash."""

import gzip
import json
import random

import pytest
from helpers import H100

from spdiag import SpdiagError, analyze

ODD = [None, -1, 0, 1, 2**40, "", "x", [], [[]], [[0, 0, 0, 0]] * 4, [[1, 2, 3]] * 6, ["[1, 2]"] * 6, [[[3], [1]]]]
SETS = ["sp2-ring-blocking", "sp2-ulysses-straggler", "sp2-allgather", "layout-480p-legacy", "hostwork-a-item"]


def damage(events, rng):
    categories = sorted({event.get("cat", "") for event in events})
    dropped = rng.sample(categories, rng.randrange(3))
    kept = rng.choice([1, 1, 0.9, 0.3, 0.02])
    events = [event for event in events if event.get("cat", "") not in dropped and rng.random() < kept]
    for event in rng.sample(events, len(events) // 8):
        choice = rng.random()
        if choice < 0.5 and event.get("args"):
            event["args"][rng.choice(list(event["args"]))] = rng.choice(ODD)
        elif choice < 0.7 and "dur" in event:
            event["dur"] *= rng.choice([0, 0.1, 30])
        elif choice < 0.85 and "ts" in event:
            event["ts"] += rng.uniform(-3000, 3000)
        else:
            event["name"] = rng.choice(events).get("name", "")
    return events


def check(folder, seed):
    rng = random.Random(seed)
    for path in sorted((H100 / rng.choice(SETS)).iterdir()):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        trace["traceEvents"] = damage(trace["traceEvents"], rng)
        (folder / path.stem).write_text(json.dumps(trace))
    try:
        report = analyze(folder)
    except SpdiagError as error:
        assert "\n" not in str(error)
        return
    for rank in report.ranks:
        assert min(rank.time_ms.values()) >= 0
        assert sum(rank.time_ms.values()) == pytest.approx(rank.span_ms)
    for gain in (fix.gain for finding in report.findings for fix in finding.fixes if fix.gain):
        assert gain.low <= gain.expected <= gain.high <= 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(60))
def test_damaged_recordings(tmp_path, seed):
    check(tmp_path, seed)
