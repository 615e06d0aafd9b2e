"""Where a module's rows are: in a table on the servers or in a saved model, in this process, or partly in each."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from paramhub._client import adapter, local_table
from paramhub._client.table import Table
from paramhub._core.rule import Rule
from paramhub._core.spec import NO_RULE, TableSpec
from paramhub._store.arrays import Floats, Ids
from paramhub.init import _Initialiser
from paramhub.torch._host import checksum, from_host, to_host

MOST_COPIED = 2**31  # bytes of one table's rows in a state dict or a copy of a model


@dataclass(frozen=True)
class Declaration:
    """What a table is, apart from its rows. `options` are those of `worker.table` that were given."""

    dim: int
    rule: Rule | None
    init: _Initialiser
    options: dict[str, Any]
    persistent: bool = True
    vocabulary: int | None = None  # the number of rows of the matrix that it came from


class Held(NamedTuple):
    """Rows in this process, in order of their ids.

    With a `base`, which is what the source had for these ids, they lie over the source's rows. Without one, they are
    all rows that the table has.
    """

    ids: Ids
    weight: torch.Tensor
    base: Floats | None = None


class Trainer(NamedTuple):
    """The worker that trains a table, and the function that sends it what was written into the table."""

    worker: adapter.WorkerAdapter
    send: Callable[[], None]


class TableRows:
    """The rows of one table, as one model sees them.

    What the user writes is `held` here, as a dense parameter holds it, until the optimiser sends it. So a worker that
    loads other rows to evaluate them disturbs no other worker.
    """

    def __init__(self, declaration: Declaration, like: torch.Tensor) -> None:
        self.declaration, self.dim, self.vocabulary = declaration, declaration.dim, declaration.vocabulary
        self.like = like.detach().new_empty(0, self.dim)  # It has the type and the device of the outputs.
        self.source: Table | None = None
        self.held: Held | None = None
        self.spec: TableSpec | None = None  # It decides the initial rows.
        self.was_loaded = False  # whether the held rows are from a state dict
        self.was_put_back = False  # whether a load has given it the rows that it had
        self.has_local_steps = False  # whether the held rows differ from their base by local steps, and not by a write
        self.next_step_commits = True  # A local step sends nothing, so it has no reply that could bring rows.
        self.trainer: Trainer | None = None
        self.round: tuple[int, int] | None = None  # the round that the rest of a loaded model is from
        self.lost = ""  # why it has no rows any longer
        self.last_batch: tuple[object, Any] | None = None  # the look-up that last began with this table, and its key
        self._blank: Table | None = None
        self._has_views = False  # whether `matrix` has given out the held rows
        self._handed_out: list[torch.Tensor] = []  # a watcher for each state dict since the last step
        # The checksum of the rows that were last copied out since the last step, and the local steps among them.
        self._copied: tuple[int, Held | None] | None = None

    @property
    def exists(self) -> bool:
        return bool(self.source or self.held)

    @property
    def is_trained(self) -> bool:
        return self.trainer is not None and not self.trainer.worker.has_left

    @property
    def is_replaced(self) -> bool:
        """Whether the held rows are all that it has."""
        return self.held is not None and self.held.base is None

    def connect(self, source: Table, round: tuple[int, int] | None = None) -> None:
        self.source, self.spec, self.round, self._blank = source, source._spec, round, None
        self.lost = ""
        self.take_source()

    def load(self, source: Table, round: tuple[int, int]) -> None:
        """Reads another table from now on. If a worker trains this one, those rows are written into it instead."""
        if self.is_trained:
            rows, ids, _ = adapter.read_part(source, "values")[0]
            self.replace(ids, torch.from_numpy(rows))
        else:
            self.connect(source, round)

    def disconnect(self, reason: str, keep: bool = True) -> None:
        """Gives the source up. With `keep`, it keeps a copy of the rows if they are persistent and not too many."""
        held = self.copy() if keep and self.declaration.persistent and not self._too_large() else None
        self.source, self.held, self.trainer, self.lost = None, held, None, reason

    def table_to_read(self) -> Table:
        """The table that a look-up pulls from. `overlay` completes what it gives."""
        if not self.held or self.held.base is not None:
            if self.source is not None:
                return self.source
            raise RuntimeError(
                self.lost
                or "this module has no table yet: give its model to DistributedOptimizer or paramhub.torch.load, "
                "or load a state dict, before the first forward pass"
            )
        if not self._blank:
            self._blank = local_table.holding(self.initial_spec(), np.empty(0, np.int64), np.empty(0, np.float32))
        return self._blank

    def require_current(self) -> None:
        """Checks that the rows that were just pulled belong with the rest of the model."""
        if self._handed_out:
            self.require_no_lost_write()
        if self.round:
            self._require_its_round()

    def _require_its_round(self) -> None:
        if self.round is not None and self.source and (now := adapter.round_of(self.source)) != self.round:
            raise RuntimeError(
                f"this model was loaded at round {self.round[0]:,}, but its table {self.source.name!r} follows a "
                f"source that has changed since, and is at round {now[0]:,}. Use paramhub.torch.follow, or call "
                "`load` and the model in one `with follower.read()` block. A `freeze` of the model stays at its round"
            )

    def overlay(self, ids: Ids, rows: Floats) -> None:
        """Completes the flat rows that were pulled from `table_to_read`."""
        if self.held and len(self.held.ids):
            positions = np.minimum(np.searchsorted(self.held.ids, ids), len(self.held.ids) - 1)
            found = self.held.ids[positions] == ids
            rows.reshape(-1, self.dim)[found] = to_host(_take(self.held.weight, positions[found]))

    def pull(self, ids: Ids) -> Floats:
        rows = self.table_to_read().pull(ids)
        self._require_its_round()
        self.overlay(ids, rows.reshape(-1))
        return rows

    def table(self) -> Table:
        """A handle that sees what this model sees. If no worker trains the table, held rows are read-only in it."""
        if self.trainer and self.is_trained and self.is_written():
            self.trainer.send()
        if self.source and not self.is_written():
            if not self.has_local_steps:
                self.take_source()
            return self.source
        self.table_to_read()
        ids, weight, _ = self.copy()
        return local_table.holding(self.initial_spec(), ids, to_host(weight))

    def initial_spec(self, name: str = "embedding", seed: int = 0) -> TableSpec:
        """What decides the rows of ids that are not stored. The arguments count only if nothing has decided that."""
        if not self.spec:
            init, dtype = self.declaration.init._spec(), self.declaration.options.get("dtype", "float32")
            self.spec = TableSpec(name, self.dim, NO_RULE, "mean", init, seed, dtype=dtype)
        return self.spec.values_only()

    def replace(self, ids: Ids, weight: torch.Tensor) -> None:
        """Makes these the table's only rows. It keeps `weight` itself if the ids are in order."""
        if not (ids[:-1] < ids[1:]).all():
            ids, order = np.unique(given := ids, return_index=True)
            if len(ids) < len(given):
                raise ValueError(f"the id {np.delete(given, order)[0]} has more than one row")
            weight = _take(weight, order)
        self.held, self.has_local_steps, self._handed_out = Held(ids, weight), False, []
        if not self.is_trained:
            self.source, self.round = None, None

    def take_loaded(self, ids: Ids, weight: torch.Tensor) -> None:
        """Like `replace`, but putting back the rows that the model had is no write, as for a dense parameter."""
        same = self._copied and self.is_trained and checksum(ids, weight) == self._copied[0]
        # Unless a load has hidden them, the source's rows may have been assigned since.
        if self._copied and same and (self.is_replaced or checksum(*self.copy()[:2]) == self._copied[0]):
            self.held, self._handed_out = _cloned(self._copied[1]), []
            self.has_local_steps, self.was_put_back = self.held is not None, True
        else:
            self.replace(ids, weight)
            self.was_loaded = True

    def held_rows(self, ids: Ids) -> Floats:
        """The rows of some distinct ids, which are held from now on."""
        positions = self._hold(ids)
        assert self.held
        return to_host(_take(self.held.weight, positions))

    def write(self, ids: Ids, rows: Floats) -> None:
        positions = torch.from_numpy(self._hold(ids))
        assert self.held
        self.held.weight.index_copy_(0, positions.to(self.held.weight.device), from_host(rows, self.held.weight))

    def _hold(self, ids: Ids) -> Ids:
        """Sees to it that the rows of these ids are held, and returns their positions."""
        held = self.held or Held(np.empty(0, np.int64), self.like, np.empty((0, self.dim), np.float32))
        if len(new := np.setdiff1d(ids, held.ids)) or not self.held:
            weight = from_host(self.pull(new), held.weight)
            order = np.argsort(every := np.concatenate([held.ids, new]), kind="stable")
            base = None if held.base is None else np.concatenate([held.base, to_host(weight)])[order]
            held = Held(every[order], _take(torch.cat([held.weight, weight]), order), base)
        self.held = held
        return np.searchsorted(held.ids, ids)

    def can_be_matrix(self) -> bool:
        """Whether the matrix that it came from is small enough to read, or is here anyway."""
        assert self.vocabulary is not None
        return 4 * self.dim * self.vocabulary <= MOST_COPIED or bool(
            self.held and len(self.held.ids) >= self.vocabulary
        )

    def matrix(self) -> torch.Tensor:
        """The rows 0 to `vocabulary - 1`. A write into them is a write into the table."""
        assert self.vocabulary is not None
        if not self.can_be_matrix():
            raise RuntimeError(
                f"this needs all {self.vocabulary:,} rows of a table's weight, which are over {MOST_COPIED / 2**30:g} "
                "GiB. Call the module to get rows, use `init=` or `module.table` to write them, or leave the tables' "
                "parameters out"
            )
        with torch.inference_mode(False), torch.no_grad():
            first = int(self._hold(np.arange(self.vocabulary))[:1].sum())
            assert self.held
            (ids, weight, base), self._has_views = self.held, True
            if (weight.dtype, weight.device) != (self.like.dtype, self.like.device):
                base = None if base is None else to_host(from_host(base, self.like))
                self.held = Held(ids, weight := weight.to(self.like), base)
            return weight[first : first + self.vocabulary]

    def is_written(self) -> bool:
        """Whether the held rows differ from the source's, for another reason than local steps."""
        if not self.held or self.has_local_steps:
            return False
        return self.held.base is None or not np.array_equal(to_host(self.held.weight), self.held.base)

    def take_source(self) -> None:
        """Drops the held rows. If the user still has a view of `matrix`, that gets the source's values instead."""
        held, self.held, self.has_local_steps, self.was_loaded = self.held, None, False, False
        has_views, self._has_views, self._copied = self._has_views, False, None
        if not (held and self.source and has_views):
            return
        ids, storage, like = held.ids, weakref.ref(held.weight.untyped_storage()), held.weight.new_empty(0)
        layout = held.weight.storage_offset(), held.weight.shape, held.weight.stride()
        del held
        if (viewed := storage()) is not None:
            with torch.inference_mode(False):
                weight = like.set_(viewed, *layout).copy_(torch.from_numpy(self.source.pull(ids)))
            self.held, self._has_views = Held(ids, weight, to_host(weight).copy()), True

    def copy(self) -> Held:
        """All stored rows, in memory of their own."""
        if self.held and self.held.base is None:
            return Held(self.held.ids, self.held.weight.to("cpu", copy=True))
        rows, ids, _ = adapter.read_part(self.table_to_read(), "values")[0]
        if self.held:
            changed = self.held.ids[(to_host(self.held.weight) != self.held.base).any(1)]
            stored, ids = (ids, rows), np.union1d(ids, changed)
            rows = np.empty((len(ids), self.dim), np.float32)
            rows[np.searchsorted(ids, stored[0])], rows[np.searchsorted(ids, changed)] = stored[1], self.pull(changed)
        self._require_its_round()
        return Held(ids, torch.from_numpy(rows))

    def require_copyable(self) -> None:
        if size := self._too_large():
            raise RuntimeError(
                f"the table {self.initial_spec().name!r} has {size / 2**30:.1f} GiB of rows, and a state dict or a "
                f"copy of a model takes at most {MOST_COPIED / 2**30:g} GiB of a table. Give the module "
                "persistent=False, and save the table on the servers, with checkpoints or cluster.save"
            )

    def state(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids and the rows for a state dict. They are a copy, unless this model alone has the rows."""
        if not self.exists and not self.lost:
            return torch.empty(0, dtype=torch.int64), torch.empty(0, self.dim, dtype=self.like.dtype)
        self.require_copyable()
        if self.held and not self.source:
            self.held = Held(self.held.ids, self.held.weight.to(self.like.dtype))
            return torch.tensor(self.held.ids), self.held.weight.detach()
        with torch.inference_mode(False):
            ids, weight, _ = self._copy_out()
            weight = weight.to(torch.promote_types(self.like.dtype, torch.float32))
            self._handed_out = [*self._handed_out[-63:], watcher := weight.detach()]
            watcher.data = weight.new_empty(0)  # It keeps the copy's version counter, but not its memory.
        return torch.tensor(ids), weight

    def require_no_lost_write(self) -> None:
        """In PyTorch a write into a state dict changes the model. Here it changes only a copy, so it must not pass."""
        if self._handed_out and any(each._version for each in self._handed_out):
            self._handed_out = []
            raise RuntimeError(
                f"the state dict of the table {self.initial_spec().name!r} was changed in place, but it is a copy "
                "of the rows. Call `load_state_dict` to change the table, or change a deep copy of the state dict"
            )

    def outdate_copies(self) -> None:
        """Call it before the model gets new values."""
        self.require_no_lost_write()
        self._handed_out, self._copied = [], None

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableRows":
        copied = _restored(*self.__reduce__()[1])
        copied.like = self.like
        if not self.declaration.persistent and self.source:
            copied.source, copied.round = self.source, self.round
        return copied

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        """A connection cannot leave its process, so a pickle has the rows themselves."""
        held = None
        if (self.exists or self.lost) if self.declaration.persistent else (self.held and not self.source):
            self.require_copyable()
            with torch.inference_mode(False):
                ids, weight, _ = self._copy_out()
                held = torch.tensor(ids), weight
        return _restored, (self.declaration, self.like, self.spec and self.spec.values_only(), held)

    def _copy_out(self) -> Held:
        """A `copy` that may come back through `take_loaded`."""
        copied = self.copy()
        if self.is_trained and not self.is_written():
            self._copied = checksum(*copied[:2]), _cloned(self.held if self.has_local_steps else None)
        return copied

    def _too_large(self) -> int:
        """The bytes of the stored rows if they are too many to copy, and else 0. Rows that are only here never are."""
        if not self.source or (self.held and self.held.base is None):
            return 0
        size = 4 * self.dim * len(self.source)
        return size if size > MOST_COPIED else 0


def _restored(
    declaration: Declaration, like: torch.Tensor, spec: TableSpec | None, held: tuple[torch.Tensor, torch.Tensor] | None
) -> TableRows:
    rows = TableRows(declaration, like)
    rows.spec, rows.held = spec, held and Held(held[0].numpy(force=True), held[1])
    return rows


def _cloned(held: Held | None) -> Held | None:
    return held and held._replace(weight=held.weight.clone())


def _take(weight: torch.Tensor, positions: Ids) -> torch.Tensor:
    return weight.index_select(0, torch.from_numpy(positions).to(weight.device))
