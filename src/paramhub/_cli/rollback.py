"""`paramhub rollback`."""

from typing import Annotated

import typer

from paramhub._core.text import printable


def rollback(
    path: Annotated[str, typer.Argument(metavar="FOLDER", help="A folder of checkpoints, or its URL.")],
    round: Annotated[int, typer.Option(min=0, metavar="R", help="The latest round to keep.")],
) -> None:
    """Make an earlier state the one that resumes and is followed.

    It takes the newest state at or before the round. Later checkpoints and deltas move to FOLDER/set-aside. Stop the
    job that writes to the folder first.

    \b
    Example:
      paramhub rollback checkpoints --round 120000
    """
    from paramhub._checkpoint import folder
    from paramhub._checkpoint.rollback import roll_back

    done = roll_back(root := folder.absolute(path), round)
    moved = f"{done.moved:,} later save(s) are in {folder.shown(done.folder)}" if done.moved else "it had nothing later"
    print(printable(f"{folder.shown(root)} is at round {done.round:,}; {moved}"))
