"""Shared by the tests: the command as a real process, and the H100 recordings kept with the project."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
H100 = ROOT / "tests" / "data" / "h100"


def spdiag(*args, expect=0, **options):
    done = subprocess.run([sys.executable, "-m", "spdiag", *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == expect, done.stdout + done.stderr
    assert expect == 3 or "Traceback" not in done.stderr
    return done


def spdiag_json(*args, **options):
    return json.loads(spdiag(args[0], "--json", *args[1:], **options).stdout)
