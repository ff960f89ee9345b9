import gzip
import json

import pytest
from helpers import H100

HOSTILE = '=cmd|</script><img src=x onerror="window.ran=1">[link](x)**bold**<a href="x">%{x}</a>'


@pytest.fixture(scope="session")
def hostile():
    return HOSTILE


@pytest.fixture(scope="session")
def hostile_run(tmp_path_factory):
    """A real recording whose kernels, device and syncing operator have names that look like markup."""
    trace = json.loads(gzip.decompress((H100 / "hostwork-a-item" / "rank0.json.gz").read_bytes()))
    for event in trace["traceEvents"]:
        if event.get("cat") == "kernel":
            event["name"] = HOSTILE + event["name"]
        elif event["name"] == "aten::item":
            event["name"] = f"aten::{HOSTILE}"
    for device in trace["deviceProperties"]:
        device["name"] = HOSTILE
    folder = tmp_path_factory.mktemp("hostile")
    (folder / "rank0.json").write_text(json.dumps(trace))
    return folder
