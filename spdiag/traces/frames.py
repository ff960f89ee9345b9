"""The tables as pandas DataFrames, for your own questions. Reading and analysing never import pandas."""

from dataclasses import fields
from enum import IntEnum
from typing import Any

import pandas as pd

from spdiag.traces.tables import DeviceEvents, DeviceKind, HostEvents, HostKind, Trace


def host_frame(trace: Trace) -> pd.DataFrame:
    """One row a host span. `parent` is a row of this frame; `inputs` and `comm` hold their records, or None."""
    frame = _frame(trace, trace.host, HostKind)
    frame["inputs"] = _records(trace.inputs, frame["inputs"])
    return frame


def device_frame(trace: Trace) -> pd.DataFrame:
    """One row a kernel, copy or memset. `launch` is a row of the host frame."""
    return _frame(trace, trace.device, DeviceKind)


def _frame(trace: Trace, table: HostEvents | DeviceEvents, kinds: type[IntEnum]) -> pd.DataFrame:
    frame = pd.DataFrame({column.name: getattr(table, column.name) for column in fields(table)})
    frame["name"] = pd.Categorical.from_codes(table.name, pd.Index(trace.names))
    frame["kind"] = pd.Categorical.from_codes(table.kind, pd.Index([kind.name.lower() for kind in kinds]))
    frame["comm"] = _records(trace.comms, frame["comm"])
    frame["ms"] = (table.end - table.start) / 1e6
    return frame


def _records(records: list[Any], rows: pd.Series) -> pd.Series:
    return pd.Series([*records, None], dtype=object).take(rows.to_numpy()).reset_index(drop=True)
