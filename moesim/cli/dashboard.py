"""dashboard."""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

import moesim

LOOPBACK = "127.0.0.1"


def dashboard(
    scenario: Annotated[
        Path | None, typer.Argument(metavar="SCENARIO", help="Open on this scenario, and not on DeepSeek-V3.")
    ] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default, the first free from 8501.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no login.")] = LOOPBACK,
    browser: Annotated[bool, typer.Option(help="Open a browser, where there is a screen.")] = True,
) -> None:
    """Explore plans in a web page."""
    from moesim.dashboard.limits import check_size

    options: dict[str, object] = {"server.address": host, "browser.gatherUsageStats": "false"}
    if host not in (LOOPBACK, "localhost"):
        # With no name to print, Streamlit would ask a public service for this machine's address.
        name = socket.gethostname() if host in ("0.0.0.0", "::") else host
        options |= {"server.allowedHosts": "*", "browser.serverAddress": name}
    if port:
        options["server.port"] = port
    if not browser:
        options["server.headless"] = "true"
    if scenario:
        check_size(moesim.load(scenario))
    script = Path(moesim.__file__).with_name("dashboard") / "main.py"
    flags = [f"--{name}={value}" for name, value in options.items()]
    arguments = ["--", str(scenario.absolute())] if scenario else []
    os.execv(sys.executable, [sys.executable, "-P", "-m", "streamlit", "run", str(script), *flags, *arguments])


def register(app: typer.Typer) -> None:
    app.command()(dashboard)
