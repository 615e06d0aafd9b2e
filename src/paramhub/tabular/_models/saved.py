"""A trained model's folder: `model.json` beside the tables that the cluster saved. The reference gives the format."""

from collections.abc import Iterator

import msgspec

import paramhub as ph
from paramhub.tabular._data.batch import Batch
from paramhub.tabular._data.reading import Reader
from paramhub.tabular._data.schema import Schema
from paramhub.tabular._data.sources import parts_of
from paramhub.tabular._data.table import Dialect
from paramhub.tabular._models.features import Features, Number, TableFeatures, number_ids
from paramhub.tabular._models.folder import Folder
from paramhub.tabular._models.oddities import Totals, UnknownIds
from paramhub.tabular._models.options import Model
from paramhub.tabular._models.parameters import ModelTables
from paramhub.tabular._models.progress import note
from paramhub.tabular._models.scaling import LibsvmFeatures, scaling_in
from paramhub.tabular._models.target import Doubles, Target

VERSION = 2
_NAME, REPORT = "model.json", "report.html"


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Description(_Versioned, frozen=True):
    model: Model
    target: Target
    input: Schema
    amounts: dict[str, Number] = {}  # the columns of whole numbers that are more than ids

    def write(self, folder: Folder) -> None:
        folder.write(_NAME, msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    @classmethod
    def read(cls, folder: Folder) -> "Description":
        path, text = f"{folder}/{_NAME}", folder.read(_NAME)
        if text is None:
            raise ValueError(f"{folder} has no {_NAME}: give the folder that `paramhub train --out` wrote")
        try:
            version = msgspec.json.decode(text, type=_Versioned).version
            if not 1 <= version <= VERSION:
                raise ValueError(f"{path} has format version {version}; this release reads versions 1 to {VERSION}")
            return msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None


class SavedModel:
    """Predicts from a folder, with no cluster."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.description = folder, Description.read(folder)
        self.manifest = folder.read("manifest.json")  # it differs from one save to the next
        loaded = ph.load(folder.path, state=False)
        self.tables = {name: table for name, table in loaded.items() if isinstance(table, ph.Table)}
        schema, scaling = self.description.input, self.tables.get("scaling")
        if "weights" not in self.tables or (self.description.model == "fm") != ("factors" in self.tables):
            raise ValueError(f"the tables in {folder} are not those that its {_NAME} describes; train again")
        self.parameters = ModelTables(self.tables["weights"], self.tables.get("factors"))
        self.numbers = _scaled_columns(schema, scaling) | self.description.amounts
        self._features: Features = (
            LibsvmFeatures(scaling_in(scaling))
            if schema.layout == "libsvm"
            else TableFeatures(list(schema.single_columns), self.numbers)
        )

    def predict(self, batch: Batch) -> Doubles:
        return self.parameters.predict(self._features.encode(batch), self.description.target)

    def predict_all(self, data: object, dialect: Dialect) -> Iterator[Doubles]:
        """Yield the predictions for files or frames, in order."""
        version, classes = self.description.version, self.description.target.classes or ()
        reader = Reader(self.description.input, note, dialect=dialect, version=version, classes=classes)
        unknown = UnknownIds(reader.schema, self.parameters.weights, self.numbers)
        for part in parts_of(data, note):
            totals = Totals(reader.schema)
            for batch, where in reader.read(part):
                unknown.add(batch, where)
                totals.add(batch, where)
                yield self.predict(batch)
            for warning in totals.warnings():
                note(warning)
        for warning in unknown.warnings():
            note(warning)

    def check_unchanged(self) -> None:
        """The optimiser's state is only in the folder, so that must still hold this model."""
        if self.folder.read("manifest.json") != self.manifest:
            raise ValueError(f"{self.folder}, which this model came from, has been replaced or removed since")


def _scaled_columns(schema: Schema, scaling: ph.Table | None) -> dict[str, Number]:
    """A column of "numbers" gives its scaled value alone, and has its centre and scale in the table."""
    numbers = {}
    for name in (name for name, kind in schema.single_columns.items() if kind == "numbers"):
        centre, scale = (0, 0) if scaling is None else scaling.pull(number_ids(name)[:1], missing="zeros")[0].tolist()
        numbers[name] = Number(centre, scale or 1.0)
    return numbers
