"""Chains of small eager kernels each read and write the whole activation.

**Pattern.** Norms, casts, modulation, RoPE, residual sums and concatenations that follow one another inside the
denoiser's repeated blocks, where fusing them would save at least 1% of the compute time. It needs no idle GPU: each of
these kernels is bound by memory.

**Fix.** `compile` makes each chain one kernel. Equal within rounding. A chain is priced from its bytes: one tensor in
and one out, or two of each where it joins two, at 55% of the GPU's copy bandwidth. A GPU at its power limit then slows
its matrix products, and the price allows for that. The launches that fusion saves count too.

**Limits.** What a model does once a call, outside its blocks, is left out, and so are blocks that are compiled already.
Of operators on complex numbers only RoPE's product fuses. A graph break splits a chain, and a trace cannot show where.
Without shapes a chain is priced from its longest kernel. On a CPU the share that Inductor realises is assumed, and the
range is wide. The time to compile is not counted; `spdiag fix` reports it.
"""

import numpy as np

from spdiag.analyzers.attribution.blocks import computing_ns
from spdiag.analyzers.attribution.context import Context
from spdiag.analyzers.findings.base import Diagnosis, costliest, percent, where_from
from spdiag.analyzers.findings.fusion import compile_proposal, find_fusions
from spdiag.analyzers.report import Finding

ID = "unfused-pointwise"
_LEAST_SAVING = 0.01


def diagnose(context: Context) -> Diagnosis | None:
    fusions = find_fusions(context)
    main = max(fusions, key=lambda fusion: fusion.ns - fusion.fused_ns, default=None)
    if main is None or main.ns - main.fused_ns < _LEAST_SAVING * computing_ns(main.rank):
        return None
    rank, work = main.rank, main.rank.timeline.work
    worst = main.rows[main.chain == np.argmax(np.bincount(main.chain, work.duration[main.rows]))]
    moved = float(np.nansum(rank.demand.bytes[main.rows]))
    kernels = "kernels" if work.on_device else "operators"
    evidence = [
        f"{len(main.rows):,} {kernels} in {main.chains:,} chains take {main.ns / 1e6:,.1f} ms"
        f"{f' and move {moved / 1e9:,.1f} GB' * (moved > 5e7)}; fused, about {main.fused_ns / 1e6:,.1f} ms.",
        costliest(rank, main.rows),
        f"The longest chain has {len(worst)} {kernels} and takes {work.duration[worst].sum() / 1e6:,.2f} ms"
        f"{where_from(rank, worst)}.",
    ]
    share = percent(context.share(sum(fusion.ns for fusion in fusions)))
    finding = Finding(
        ID,
        f"Unfused chains of norms, casts and pointwise {kernels} take {share} of the time.",
        evidence,
        fixes=[],
        window=rank.window(work.start[worst[0]], work.end[worst[-1]]),
    )
    return Diagnosis(finding, [compile_proposal(fusions)])
