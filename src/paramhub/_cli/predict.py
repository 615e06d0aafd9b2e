"""`paramhub predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def predict(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `paramhub train --out` wrote.")],
    file: Annotated[Path, typer.Argument(help="Rows with the columns that the model learned from; no label needed.")],
) -> None:
    """Print one probability or value for each row of a file, in order.

    \b
    Example:
      paramhub predict model new.csv > predictions.txt
    """
    from paramhub._data.reading import read_file
    from paramhub._models.progress import note
    from paramhub._models.saved import SavedModel

    model = SavedModel(folder)
    for number, (batch, _) in enumerate(read_file(file, model.description.input, note, labelled=False)):
        for warning in model.strange_columns(batch) if number == 0 else ():
            note(f"{file}: {warning}")
        sys.stdout.write("".join([f"{prediction:.9g}\n" for prediction in model.predict(batch).tolist()]))
    sys.stdout.flush()  # here, where a closed pipe or a full disk is still reported well
