"""What every command shares to print: consoles, JSON, and text that came from a trace."""

import re
import sys
from typing import Any

from rich.console import Console

# Markup is off so that a name from a trace stays text; style with rich.text.Text.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """One line without the characters that a terminal would act on."""
    return _CONTROL.sub(" ", str(text))


def note(message: str) -> None:
    """Progress and asides go to standard error, which leaves standard output to the result."""
    err.print(plain(message), style="dim", soft_wrap=True)


def print_json(value: Any) -> None:
    """Print dataclasses, lists and dicts as JSON."""
    import json

    import msgspec

    sys.stdout.write(json.dumps(msgspec.json.decode(msgspec.json.encode(value)), indent=2) + "\n")
