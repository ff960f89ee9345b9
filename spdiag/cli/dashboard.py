"""`spdiag dashboard`."""

from pathlib import Path
from typing import Annotated

import typer


def dashboard(
    path: Annotated[
        Path | None, typer.Argument(help="A run, a trace file, or a folder to list runs from.", show_default=False)
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port. By default, the first free one from 8501.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on. The dashboard has no login.")] = "127.0.0.1",
    allow_apply: Annotated[
        bool, typer.Option("--allow-apply", help="Let visitors run fixes and commands even beyond loopback.")
    ] = False,
) -> None:
    """Explore runs in the browser, apply fixes, compare runs and plan layouts."""
    from spdiag.dashboard.app.server import serve

    serve(path, host, port, allow_apply)
