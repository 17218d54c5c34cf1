"""The commands on the project as a whole."""

from pathlib import Path
from typing import Annotated

import typer

from egopipe.stages.options import (
    ConfigOptions,
)
from egopipe.stages.table import open_dag


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="Where to start it. Default: here.")
    ] = Path(),
    source: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help="Derive the config from these recordings, or from sim:SUITE. Repeat it to add people's.",
        ),
    ] = None,
    urdf: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The robot's URDF, to line its joints up with people.")
    ] = None,
    joints: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="The URDF's joint for each action, if their names differ."),
    ] = None,
) -> None:
    """Start a project. Without --source, it gets the example configs and the cluster's profile."""
    from egopipe.commands.init import init_project

    init_project(folder.expanduser(), source, urdf, joints)


def reference() -> None:
    """Print every config key with its default and meaning, as Markdown."""
    from egopipe.config.reference import reference_page

    print(reference_page(), end="")


def status(
    options: ConfigOptions,
) -> None:
    """Say what is stale, and which setting or input made it so."""
    loaded = options.load()
    from egopipe.commands.status import print_status
    from egopipe.report.site.renewal import kept_current

    with kept_current(open_dag(loaded)) as dag:
        print_status(dag)


def clean(
    options: ConfigOptions,
    delete: Annotated[bool, typer.Option("--delete", help="Delete what is listed.")] = False,
) -> None:
    """List the episodes, models and leftover files that nothing current uses."""
    loaded = options.load()
    from egopipe.commands.clean import clean as clean_results
    from egopipe.report.site.renewal import kept_current

    with kept_current(open_dag(loaded)) as dag:
        clean_results(dag, delete=delete)
