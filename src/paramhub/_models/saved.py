"""A trained model's folder: `model.json` beside the tables that the cluster saved. docs/files.md gives the format."""

from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

import paramhub as ph
from paramhub._data.batch import Batch
from paramhub._data.schema import Schema
from paramhub._models.parameters import Parameters
from paramhub._models.scaling import scaled
from paramhub._models.target import Doubles, Target

VERSION = 1
_NAME = "model.json"
_SAMPLE_ROWS, _FEWEST_TO_JUDGE = 10_000, 5


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Description(_Versioned, frozen=True):
    model: Literal["linear", "fm"]
    target: Target
    input: Schema

    def write(self, folder: Path) -> None:
        partial = folder / f"{_NAME}.partial"
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        partial.replace(folder / _NAME)

    @classmethod
    def read(cls, folder: Path) -> "Description":
        path = folder / _NAME
        if not path.is_file():
            raise ValueError(f"{folder} has no {_NAME}: give the folder that `paramhub train --out` wrote")
        text = path.read_bytes()
        try:
            version = msgspec.json.decode(text, type=_Versioned).version
            if version != VERSION:
                raise ValueError(f"{path} has format version {version}; this release reads version {VERSION}")
            return msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None


class SavedModel:
    """Predicts from a folder, with no cluster."""

    def __init__(self, folder: Path) -> None:
        self.description = Description.read(folder)
        tables = {name: table for name, table in ph.load(folder).items() if isinstance(table, ph.Table)}
        has_factors = self.description.model == "fm"
        if "weights" not in tables or has_factors != ("factors" in tables):
            raise ValueError(f"the tables in {folder} are not those that its {_NAME} describes; train again")
        self._parameters = Parameters(tables["weights"], tables.get("factors"))
        self._scaling = tables.get("scaling")

    def predict(self, batch: Batch) -> Doubles:
        return self._parameters.predict(scaled(batch, self._scaling), self.description.target)

    def strange_columns(self, batch: Batch) -> list[str]:
        """Warnings about columns whose ids are mostly new: dates or codes that are written another way, as a rule."""
        sample = batch.between(0, min(batch.rows, _SAMPLE_ROWS))
        names = [f"column {name!r}" for name in self.description.input.columns] or ["the features"]
        present = ~np.isnan(sample.values)
        unknown = present & (self._parameters.weights.pull(sample.ids, missing="zeros")[:, 0] == 0)
        counts = (mask.reshape(-1, len(names)).sum(axis=0).tolist() for mask in (present, unknown))
        return [
            f"{new / filled:.0%} of the values in {name} are unknown to the model, and add nothing. "
            "Are they written as they were in training?"
            for name, filled, new in zip(names, *counts, strict=True)
            if filled >= _FEWEST_TO_JUDGE and new > filled / 2
        ]
