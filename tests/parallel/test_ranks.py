"""The tuned attention and its patches on real ranks. Each launch runs a whole file of checks."""

import importlib.util
import os

import pytest
import torch
from parallel import engine_checks, site_checks, strategy_checks
from parallel.real_ranks import failures
from patched import DEVICES
from torch._subclasses.fake_tensor import FakeTensorMode

from spdiag.agent.sites import graph


def assert_all_pass(module, checks, *args, **options):
    found = failures(module.__file__, *args, [check.__name__ for check in checks], **options)
    assert not any(found.values()), "\n".join(found.values())
    assert found.keys() == {check.__name__ for check in checks}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [2, 4])
def test_every_strategy_equals_attention_on_one_rank(ranks, device):
    assert_all_pass(strategy_checks, strategy_checks.CHECKS, ranks, device)


@pytest.mark.parametrize("device", DEVICES)
def test_handwritten_sites_on_two_ranks(device):
    assert_all_pass(site_checks, site_checks.CHECKS, 2, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_handwritten_sites_on_four_ranks(device):
    checks = [site_checks.ulysses_around_a_ring, site_checks.shares_that_change_on_one_rank_alone]
    assert_all_pass(site_checks, [*checks, site_checks.one_rank_falls_back], 4, device)


def test_inside_diffusers():
    assert_all_pass(engine_checks, engine_checks.CHECKS["diffusers"], 2, "cpu", env={"CHECK_ENGINE": "diffusers"})


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("engine", engine_checks.CHECKS)
def test_inside_each_engine_on_the_gpu(engine, ranks):
    if not (os.environ.get("WAN_HOME") if engine == "wan" else importlib.util.find_spec(engine)):
        pytest.skip("needs WAN_HOME, a clone of Wan 2.2" if engine == "wan" else f"needs {engine}")
    assert_all_pass(engine_checks, engine_checks.CHECKS[engine], ranks, "cuda", env={"CHECK_ENGINE": engine})


def test_a_site_compiles_with_its_lengths_on_the_host():
    """Tracing needs no real GPU."""
    with FakeTensorMode():
        q = torch.empty(1, 8, 2, 16, device="cuda")
        out = graph._SITE_CALL(q, [q, q, q, torch.tensor([8])], [], 0, list(q.shape), [0, 1, 2, 3], q.dtype)
    assert (out.shape, out.device) == (q.shape, q.device)
