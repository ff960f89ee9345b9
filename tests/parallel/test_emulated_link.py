"""--emulate --link: transfers take the link's modelled time, beside the compute, and everything says so."""

import sys
import time
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from helpers import ROOT, spdiag, spdiag_json
from patched import DEVICES

from spdiag.agent import emulation
from spdiag.agent.clock import wait_for
from spdiag.agent.emulation import join_fake_group
from spdiag.agent.messages import Wire
from spdiag.agent.wire import lay
from spdiag.analyzers.plan.network import Network, Transfer
from spdiag.profiler.wires import wire_named
from spdiag.specs.links import link_named


@pytest.mark.parametrize("name", ["nvlink", "xgmi", "ib", "40"])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_the_wire_takes_as_long_as_the_planner_says(name, ranks):
    link, transfer = link_named(name), Transfer("all_to_all", 50e6, ranks)
    planned = Network(link, link, 8).time_ms(transfer, ranks).expected
    assert wire_named(name).ms(transfer.sent, ranks) == pytest.approx(planned)


class Noting(Wire):
    def ms(self, sent_bytes, ranks):
        self.gbps.append((sent_bytes, ranks))
        return 40.0


@pytest.fixture
def transfers():
    join_fake_group(4)
    with ExitStack() as undo:
        undo.callback(dist.destroy_process_group)
        lay(wire := Noting("test", [], 0, 0, 0), undo)
        yield wire.gbps


@pytest.mark.parametrize("device", DEVICES)
def test_each_collective_puts_its_bytes_on_the_wire_and_is_waited_for(transfers, device):
    x, world = torch.zeros(100, device=device), dist.group.WORLD
    hop = [dist.P2POp(dist.isend, x, 1), dist.P2POp(dist.irecv, x.clone(), 3)]
    for call, expected in (
        (lambda: dist.all_to_all_single(x.clone(), x), [(300, 4)]),
        (lambda: dist.all_to_all(list(x.clone().chunk(4)), list(x.chunk(4))), [(300, 4)]),
        (lambda: dist.all_to_all_single(x.clone(), x, [50, 50, 0, 0], [50, 50, 0, 0]), [(200, 2)]),
        (lambda: dist.all_gather([x.clone() for _ in range(4)], x), [(1200, 4)]),
        (lambda: dist.all_reduce(x), [(600, 4)]),
        (lambda: functional.all_to_all_single(x, None, None, world) + 1, [(300, 4)]),
        (lambda: [work.wait() for work in dist.batch_isend_irecv(hop)], [(400, 2)] * 2),
    ):
        transfers.clear()
        began = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.current_stream().synchronize()
        assert time.perf_counter() - began > 0.039 and transfers == expected
    wait_for(x.device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("link", [None, "40"])
def test_an_emulated_program_receives_numbers_and_not_leftover_memory(device, link):
    join_fake_group(4, link and wire_named(link), echoes=True)
    sent, state = torch.randn(400, device=device), torch.get_rng_state()
    try:
        for receive in (
            lambda x: dist.all_to_all_single(x, sent),
            lambda x: dist.all_to_all(list(x.chunk(4)), list(sent.chunk(4))),
            lambda x: dist.all_to_all_single(x, sent[:100], [100] * 4, [25] * 4),
            lambda x: x.copy_(functional.all_to_all_single(sent, None, None, dist.group.WORLD)),
            lambda x: dist.recv(x, 1),
        ):
            receive(received := torch.full_like(sent, torch.nan))
            assert 0.5 < received.std() < 2
        assert torch.equal(torch.get_rng_state(), state)
    finally:
        dist.destroy_process_group()
        emulation._LAID.close()


def test_the_timer_compiles_for_a_gpu():
    import triton
    from triton.backends.compiler import GPUTarget

    from spdiag.agent.parallel.timer_kernel import emulated_transfer

    source = triton.compiler.ASTSource(emulated_transfer, {"microseconds": "i32"})
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"].count("globaltimer") == 2


@pytest.mark.slow
def test_the_reference_over_an_emulated_link(tmp_path):
    flags = ["--ranks", "2", "--emulate", "--link", "0.01", "--steps", "1", "--layers", "1", "--preset", "tuned"]
    report = spdiag_json("profile", "--out", tmp_path / "run", "--device", "cpu", *flags)
    assert (report["basis"], report["link"], report["parallel"]["ulysses"]) == ("emulated", "0.01 GB/s", 2)
    exchanges = next(entry for entry in report["ranks"][0]["collectives"] if entry["kind"] == "all_to_all")
    assert 0 < exchanges["bus_gbps"] <= 0.01
    assert any("0.01 GB/s" in warning["message"] for warning in report["warnings"] if warning["id"] == "emulated")
    assert "EMULATED rank over 0.01 GB/s" in " ".join(spdiag("analyze", tmp_path / "run").stdout.split())


@pytest.mark.parametrize("command", [[], ["--", sys.executable, str(ROOT / "examples/programs/blocking.py")]])
def test_a_link_needs_emulation_and_a_known_name(command, tmp_path):
    assert "add --emulate" in spdiag("profile", "--link", "ib", *command, expect=2, cwd=tmp_path).stderr
    assert "unknown link" in spdiag("profile", "--emulate", "--link", "x", *command, expect=2, cwd=tmp_path).stderr
