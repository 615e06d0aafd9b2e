"""`paramhub predict`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

Separator = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The text between cells, or 'whitespace'. [default: , ; tab or |]")
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="The encoding of text files, such as latin-1. [default: UTF-8]")
]
Decimal = Annotated[Literal[".", ","] | None, typer.Option(metavar=".|,", help="The decimal mark in text files.")]
MultiSeparator = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The text between the ids in a --multi cell. [default: |]")
]


def predict(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The folder that `paramhub train` wrote.")],
    file: Annotated[Path, typer.Argument(help="Rows with the columns that the model learned from; no label needed.")],
    separator: Separator = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    multi_separator: MultiSeparator = None,
) -> None:
    """Print one probability or value for each row of a file, in order.

    FILE may be a folder of parts, or - for standard input. The options default to those of training.

    \b
    Example:
      paramhub predict model new.csv > predictions.txt
    """
    from paramhub.tabular._data.table import Dialect
    from paramhub.tabular._models.folder import Folder
    from paramhub.tabular._models.saved import SavedModel

    dialect = Dialect.given(separator, encoding, decimal, multi_separator)
    for predictions in SavedModel(Folder(folder)).predict_all(file, dialect):
        sys.stdout.write("".join([f"{prediction:.9g}\n" for prediction in predictions.tolist()]))
    sys.stdout.flush()  # here, where a closed pipe or a full disk is still reported well
