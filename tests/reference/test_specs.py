import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spdiag.errors import SpdiagError
from spdiag.specs.layouts import STRATEGIES, choose_layout, valid_layouts
from spdiag.specs.models import MODELS, find_model
from spdiag.specs.workload import CHOICES, Workload, flags, resolve


def settings_of(words):
    """Read flags back as the command line would."""
    found = {}
    for flag, value in re.findall(r"--([a-z-]+) ?([^- ][^ ]*)?", " ".join(words)):
        name = flag.replace("-", "_")
        found[name] = Workload.__annotations__[name](value) if value else True
    return found


def test_published_sizes():
    small, large = find_model("wan", "1.3b"), find_model("wan", "14B")
    assert small.grid("480p", 81) == (21, 30, 52)
    assert large.grid("720p", 81) == (21, 45, 80)
    assert small.head_dim == large.head_dim == 128
    assert large.parameters == pytest.approx(14.3e9, rel=0.01)


@pytest.mark.parametrize(
    ("gpus", "asked", "expected"),
    [
        (0, {}, {"size": "tiny", "sp": "ulysses", "ranks": 2, "attention": "math", "preset": "baseline"}),
        (1, {}, {"size": "1.3b", "resolution": "480p", "sp": "none", "ranks": 1, "attention": "efficient"}),
        (4, {}, {"size": "1.3b", "sp": "ulysses", "ranks": 4}),
        (8, {}, {"sp": "ulysses", "ranks": 6}),
        (8, {"size": "14b"}, {"sp": "ulysses", "ranks": 8}),
        (8, {"ranks": 8}, {"sp": "usp", "ulysses": 4, "ring": 2}),
        (8, {"cfg_parallel": True}, {"sp": "ulysses", "ranks": 8, "ulysses": 4}),
        (1, {"device": "cpu"}, {"size": "tiny", "ranks": 2}),
        (1, {"share_gpu": True, "sp": "ring"}, {"ranks": 2, "ring": 2}),
        (1, {"preset": "tuned", "attention": "flash"}, {"attention": "flash", "layout": "fused"}),
        (2, {"model": "latte"}, {"sp": "dsp", "scheduler": "ddim"}),
        (0, {"sp": "ring", "ranks": 1}, {"sp": "none"}),
    ],
)
def test_defaults_fit_the_machine(gpus, asked, expected):
    assert expected.items() <= resolve(gpus, **asked).to_dict().items()


@pytest.mark.parametrize(
    ("gpus", "asked", "cause"),
    [
        (8, {"sp": "ulysses", "ranks": 8}, "12 heads.*--sp usp --ranks 8 --ulysses 4 --ring 2"),
        (1, {"ranks": 2}, "--emulate"),
        (0, {"ranks": 4, "ulysses": 3}, "cannot equal the 4 ranks"),
        (0, {"ranks": 3, "cfg_parallel": True}, "odd"),
        (0, {"ranks": 0}, "at least 1"),
        (0, {"sp": "dsp"}, "separate spatial and temporal"),
        (0, {"sp": "ring", "attention": "vsa"}, "whole sequence"),
        (0, {"attention": "cudnn"}, "needs a GPU"),
        (1, {"attention": "flash", "padding": "masked"}, "no mask"),
        (1, {"model": "latte", "frames": 1, "preset": "tuned"}, "single frame"),
        (0, {"frames": 80}, "77 or 81"),
        (0, {"resolution": "100x100"}, "96x96"),
        (0, {"resolution": "16x16", "frames": 1}, "padding alone"),
        (0, {"sparsity": float("nan")}, "--sparsity"),
        (0, {"steps": "4"}, "--steps"),
        (0, {"weights": "no such folder"}, "not a folder"),
        (0, {"colour": "red"}, "no setting"),
    ],
)
def test_impossible_workloads_are_refused(gpus, asked, cause):
    with pytest.raises(SpdiagError, match=cause):
        resolve(gpus, **asked)


def test_a_changed_workload_is_checked_again():
    with pytest.raises(SpdiagError, match="needs a GPU"):
        replace(resolve(0), cuda_graph=True)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: f"{model.name}-{model.size}")
def test_every_suggested_layout_is_accepted_as_itself(model):
    for ranks in range(1, 17):
        for layout in valid_layouts(model, ranks):
            assert choose_layout(model, **settings_of(layout.flags())) == layout
            assert layout.sp in ("gather-kv", "dsp") or layout.ulysses * layout.ring * layout.cfg == ranks
            assert model.heads % layout.ulysses == 0


OPTIONS = {
    **{name: st.sampled_from(values) for name, values in CHOICES.items()},
    **{name: st.integers(0, 8) for name in ("ranks", "ulysses", "ring", "steps")},
    **{name: st.booleans() for name in ("cfg_parallel", "emulate", "pab")},
    "model": st.sampled_from(["wan", "latte"]),
    "sp": st.sampled_from(STRATEGIES),
}


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 8), st.lists(st.sampled_from(list(OPTIONS)), max_size=4), st.data())
def test_a_request_is_honoured_and_reproducible_or_refused_in_one_line(gpus, names, data):
    asked = {name: data.draw(OPTIONS[name]) for name in names}
    try:
        workload = resolve(gpus, **asked)
    except SpdiagError as error:
        assert "\n" not in str(error)
        return
    assert all(getattr(workload, name) == value for name, value in asked.items() if name != "sp")
    assert Workload.from_dict(json.loads(json.dumps(workload.to_dict()))) == workload
    assert resolve(gpus, **settings_of(flags(workload))) == workload
    assert resolve(gpus, **settings_of(flags(workload, gpus))) == workload
