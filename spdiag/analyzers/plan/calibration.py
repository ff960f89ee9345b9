"""The file that `spdiag calibrate` writes and `spdiag plan --calibration` reads."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from spdiag.errors import SpdiagError

FORMAT = 1

Kind = Literal["all_to_all", "all_gather", "ring_p2p"]
Positive = Annotated[float, msgspec.Meta(gt=1e-9, lt=1e15)]
Count = Annotated[int, msgspec.Meta(gt=0, lt=2**48)]


@dataclass(frozen=True)
class LinkCurve:
    """How long one collective took among `ranks` ranks that lie `stride` apart, while all other groups ran it too."""

    kind: Kind
    ranks: Annotated[int, msgspec.Meta(ge=2, lt=2**20)]
    stride: Count
    points: Annotated[list[tuple[Count, Positive]], msgspec.Meta(min_length=2)]  # (bytes of a rank's input, ms)


@dataclass(frozen=True)
class KernelRates:
    """What large kernels sustain on one device."""

    matmul_tflops: Positive
    attention_tflops: Annotated[dict[str, Positive], msgspec.Meta(min_length=1)]  # by backend
    copy_gbps: Positive  # read plus written
    launch_us: Positive  # the host's time for one small operator


@dataclass(frozen=True)
class Calibration:
    device: str
    dtype: str
    memory_gb: Positive
    multiprocessors: Count
    kernels: KernelRates
    backend: str | None = None  # "nccl" or "gloo"; None for a single process
    world_size: Count = 1
    gpus_per_node: Count = 1
    links: list[LinkCurve] = field(default_factory=list)
    # The compute time lost for each unit of transfer time that runs beside it; None where it was not measured.
    overlap_cost: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    created: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT


def read_calibration(path: str | Path) -> Calibration:
    try:
        fields = msgspec.json.decode(Path(path).read_bytes(), type=dict)
        if isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise SpdiagError(f"{path} has format {fields['format']}, from a newer spdiag; upgrade spdiag to open it")
        return msgspec.convert(fields, Calibration)
    except OSError as error:
        raise SpdiagError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise SpdiagError(f"{path} is not a calibration ({error}); write one with `spdiag calibrate`") from None


def write_calibration(path: Path, calibration: Calibration) -> None:
    """The file appears whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(calibration)) + b"\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
