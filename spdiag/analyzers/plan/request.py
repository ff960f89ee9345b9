"""Turn what the user asked for into a job and the cluster to run it on."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from spdiag.analyzers.plan.calibration import Calibration, read_calibration
from spdiag.analyzers.plan.device import ASSUMED_SPREAD, Device
from spdiag.analyzers.plan.job import Job
from spdiag.analyzers.plan.network import OVERLAP_COST, Network
from spdiag.analyzers.plan.recorded import Recording, read_recording
from spdiag.analyzers.plan.replan import recorded_link
from spdiag.analyzers.plan.step import Cluster, Correction
from spdiag.analyzers.report import Range
from spdiag.errors import SpdiagError
from spdiag.specs.hardware import GPUS, Gpu, Link, find_gpu, gpu_named, link_named
from spdiag.specs.workload import ONE_RANK, Workload, resolve
from spdiag.traces.manifest import FILE_NAME, read_manifest

GPUS_PER_NODE = 8


@dataclass(frozen=True)
class Hardware:
    """The flags that describe the machine; None means unset."""

    gpu: str | None = None
    link: str | None = None
    network: str | None = None
    gpus_per_node: int | None = None
    memory_gb: float | None = None
    calibration: str | Path | Calibration | None = None


@dataclass(frozen=True)
class Request:
    job: Job
    cluster: Cluster
    link: str  # in words
    workload: Workload | None  # the reference implementation's settings, on one rank
    unsharded_ms: dict[str, float] | None = None  # as recorded
    notes: list[str] = field(default_factory=list)


def from_preset(settings: dict[str, Any], hardware: Hardware) -> Request:
    cluster, link, notes = _cluster(hardware, None, None)
    device = cluster.device
    defaults = {"preset": "tuned", "device": "cuda" if device.is_gpu else "cpu"}
    if settings.get("preset", "tuned") == "tuned" and settings.get("dtype", "bfloat16") != "float32":
        defaults["attention"] = device.best_attention
    elif device.is_gpu:
        defaults["attention"] = "efficient"
    workload = resolve(1, **{**defaults, **settings, "ranks": 1})
    return Request(Job.of(workload), cluster, link, workload, notes=notes)


def from_run(path: str | Path, settings: dict[str, Any], hardware: Hardware) -> Request:
    from spdiag.analyzers.analysis import analyze  # only a recorded run needs the analysis

    for name in settings.keys() - {"resolution", "frames", "layers", "guidance"}:
        raise SpdiagError(f"--{name.replace('_', '-')} comes from the recorded run; drop it, or plan from --model")
    report = analyze(path)
    manifest = read_manifest(Path(path)) if (Path(path) / FILE_NAME).is_file() else None
    guided = settings["guidance"] > 1 if "guidance" in settings else None
    recording = read_recording(report, manifest, guided)
    workload = None
    if manifest and manifest.config:
        workload = Workload.from_dict({**manifest.config, **ONE_RANK, **settings})
        job = Job.of(workload)
    else:
        job = _resized(recording.job, settings)
    cluster, link, notes = _cluster(hardware, recording, recorded_link(report))
    if workload and workload.layers < workload.spec.layers:
        notes.append(f"This is {workload.layers} layers of {workload.spec.layers}; --layers plans for more.")
    same = job.grid == recording.job.grid and cluster.device.label == recording.device.label
    unsharded = recording.unsharded_ms if same and recording.unsharded_ms else None
    return Request(job, cluster, link, workload, unsharded, recording.notes + notes)


def _resized(job: Job, settings: dict[str, Any]) -> Job:
    if "layers" in settings:
        if settings["layers"] < 1:
            raise SpdiagError(f"--layers must be at least 1, not {settings['layers']}")
        job = replace(job, layers=settings["layers"])
    given = settings.keys() & {"resolution", "frames"}
    if not given:
        return job
    if job.model.size == "traced":
        raise SpdiagError("the trace does not show how this model turns a video into tokens; plan for its own size")
    if len(given) == 1:
        raise SpdiagError("the trace shows a token count, not a video, so give both --resolution and --frames")
    return replace(job, grid=job.model.grid(settings["resolution"], settings["frames"]), grid_known=True)


def _cluster(hardware: Hardware, recording: Recording | None, seen: Link | None) -> tuple[Cluster, str, list[str]]:
    """What the user names wins, then a calibration, then the recording, then an H100 on its usual link."""
    calibration = hardware.calibration
    if isinstance(calibration, str | Path):
        calibration = read_calibration(calibration)
    gpu, device, correction, notes = _device(hardware, calibration, recording)
    if hardware.memory_gb is not None:
        device = replace(device, memory_gb=hardware.memory_gb)
    within = link_named(hardware.link or (gpu.default_link if gpu else "pcie4"), gpu)
    between = link_named(hardware.network or (within.name if "infiniband" in within.name else "infiniband"), gpu)
    network = Network(within, between, hardware.gpus_per_node or GPUS_PER_NODE)
    if calibration and calibration.links and not hardware.link:
        cost, several_nodes = calibration.overlap_cost, calibration.world_size > calibration.gpus_per_node
        network = replace(
            network,
            gpus_per_node=hardware.gpus_per_node or (calibration.gpus_per_node if several_nodes else GPUS_PER_NODE),
            curves=calibration.links,
            calibrated_gpus=calibration.world_size,
            overlap_cost=OVERLAP_COST if cost is None else Range(cost / 2, cost, min(1.0, 2 * cost + 0.05)),
        )
        link = f"{calibration.backend} as calibrated on {calibration.world_size} ranks"
    elif seen and not hardware.link and not hardware.gpu:
        network, link = replace(network, within=seen), f"the recorded link ({seen.gbps:.3g} GB/s)"
    else:
        link = f"{within.name} ({within.gbps:.0f} GB/s)"
        notes.append("Link figures are published, not measured; `spdiag calibrate` measures yours.")
        if not hardware.link and gpu is None:
            notes.append(f"The link is assumed to be {within.name}; name yours with --link.")
    return Cluster(device, network, correction), link, notes


def _device(
    hardware: Hardware, calibration: Calibration | None, recording: Recording | None
) -> tuple[Gpu | None, Device, Correction, list[str]]:
    if recording and not hardware.gpu and not (calibration and recording.device_known):
        gpu = find_gpu(recording.device.label)
        if recording.device_known:
            return gpu, recording.device, recording.correction, []
        if calibration:
            return gpu, replace(recording.device, memory_gb=calibration.memory_gb), recording.correction, []
        note = f"{recording.device.label} is not in the table, so its memory is taken as an H100's; see --memory-gb."
        return gpu, recording.device, recording.correction, [note] * (hardware.memory_gb is None)
    notes = []
    if calibration and not hardware.gpu:
        gpu, device = find_gpu(calibration.device), Device.from_calibration(calibration)
    else:
        gpu = gpu_named(hardware.gpu) if hardware.gpu else GPUS["h100"]
        same = calibration and find_gpu(calibration.device) == gpu
        device = Device.from_calibration(calibration) if calibration and same else Device.from_table(gpu)
        if device.spread == ASSUMED_SPREAD:
            notes.append(f"Kernel efficiencies on the {gpu.label} are assumed; `spdiag calibrate` measures them.")
    if recording is None:
        return gpu, device, Correction(), notes
    if not recording.device_known:
        raise SpdiagError(
            f"the run was recorded on {recording.device.label}, which is not in the table, so its times cannot be "
            f"carried to the {device.label}; drop --gpu, or plan from --model"
        )
    if gpu == find_gpu(recording.device.label):
        return gpu, replace(recording.device, memory_gb=device.memory_gb), recording.correction, []
    return gpu, device, replace(recording.correction, spread=ASSUMED_SPREAD), notes
