"""`Embedding` and `EmbeddingBag`: modules whose rows are a table on the servers."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal, NoReturn, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from paramhub._client import inputs
from paramhub._client.table import Table
from paramhub._core import limits
from paramhub._core.rule import Rule
from paramhub._core.spec import Decay
from paramhub.init import Normal, _Initialiser
from paramhub.torch import _connection
from paramhub.torch._lookup import CANNOT_TRACE, CANNOT_TRANSFORM, look_up, outside_graph, prefetch, refuse_tracing
from paramhub.torch._parameter import TableParameter
from paramhub.torch._reads import BagMode, BagRead, Read, integers
from paramhub.torch._rows import Declaration, TableRows

_DEFAULT_INIT = Normal(std=0.01)
_OF_THE_TABLE = {"dim", "rule", "init", "min_count", "max_rows", "expire_after", "decay", "bits", "dtype", "persistent"}
_TORCHS_OPTIONS = {
    "padding_idx": "it is called padding_id here, since an id is no index",
    "num_embeddings": "any int64 is an id, so there is no vocabulary size",
    "embedding_dim": "it is called dim here",
    "sparse": "a table's gradient is always sparse",
    "max_norm": "normalise the module's output instead",
    "device": "move the module with `.to(device)`",
    "freeze": "call `requires_grad_(False)` on the module",
}


class StateWithTables(OrderedDict[str, Any]):
    """As the destination of `state_dict`, this gets each table's parameter in place of its rows."""

    @property
    def prefixes(self) -> dict[int, str]:
        """The prefix of each table module's keys, by the module's `id`."""
        return {id(each.module): key.rpartition(".")[0] for key, each in self.items() if hasattr(each, "module")}


class TableModule(nn.Module):
    """What `Embedding` and `EmbeddingBag` have in common."""

    _version = 2  # of the state dict; version 1 had no rows
    missing: Literal["init", "zeros"] = "init"
    weight: TableParameter
    _borrows = False  # whether it was made by `sharing`

    def __init__(
        self,
        dim: int,
        rule: Rule | None = None,
        init: _Initialiser = _DEFAULT_INIT,
        padding_id: int | None = None,
        *,
        missing: Literal["init", "zeros"] = "init",
        min_count: int | None = None,
        max_rows: int | None = None,
        expire_after: int | None = None,
        decay: Decay | None = None,
        bits: int | None = None,
        dtype: Literal["float32", "bfloat16", "float16"] | None = None,
        persistent: bool = True,
        **others: NoReturn,
    ) -> None:
        super().__init__()
        for option in others:
            hint = f": {_TORCHS_OPTIONS[option]}" if option in _TORCHS_OPTIONS else ""
            raise TypeError(f"{type(self).__name__} has no option {option!r}{hint}")
        if not isinstance(rule, Rule | None):
            raise TypeError(
                f"rule must be None or a rule such as ph.rules.Adagrad(lr=0.05), not {rule!r:.60}; "
                f"{type(self).__name__}(dim) takes no vocabulary size"
            )
        if not isinstance(init, _Initialiser):
            raise TypeError(f"init must be one of ph.init, such as ph.init.Normal(std=0.01), not {init!r:.80}")
        if isinstance(dtype, torch.dtype):
            raise TypeError(
                'dtype is the name of the type that the servers store, such as "bfloat16"; for outputs of another '
                "type, convert the module with `.to(dtype)`"
            )
        self.dim = self.embedding_dim = limits.whole("dim", dim, 1, limits.DIM)
        self.padding_id = None if padding_id is None else limits.whole("padding_id", padding_id, -(2**63))
        self.missing = limits.one_of("missing", missing, "init", "zeros")
        bounds = {"min_count": min_count, "max_rows": max_rows, "expire_after": expire_after}
        options: dict[str, Any] = {option: inputs.limit(option, value) for option, value in bounds.items()}
        options |= {"bits": inputs.bits(bits, "a table", 32, 16, 8), "decay": inputs.decay(decay)}
        given = {option: value for option, value in (options | {"dtype": inputs.dtype(dtype)}).items() if value}
        like = torch.empty(0)
        declaration = Declaration(self.dim, rule, init, given, bool(persistent))
        self.weight = TableParameter.of(TableRows(declaration, torch.empty(0, device="cpu") if like.is_meta else like))

    @classmethod
    def from_pretrained(
        cls, weights: ArrayLike, ids: ArrayLike | None = None, rule: Rule | None = None, **options: Any
    ) -> Self:
        """Makes a module whose table starts with a copy of these rows. Unlike torch's, it is trained.

        The rows are imported when the table is created on the servers, so a restart or a resume does not import them
        again.

        Args:
            weights: A matrix with one row for each id.
            ids: The id of each row. By default they are 0 to n - 1, and the module's `weight` then acts as that matrix.
            rule: The table's own optimiser, as in the constructor.
            **options: The constructor's other options.

        Returns:
            The module.
        """
        if isinstance(weights, torch.Tensor):
            matrix = weights.detach()
        else:
            matrix = torch.tensor(inputs.numbers(weights, "the rows of", "weights"), dtype=torch.get_default_dtype())
        if matrix.ndim != 2 or not matrix.is_floating_point():
            raise ValueError(f"weights must be a matrix of floats, not {matrix.dtype} of shape {tuple(matrix.shape)}")
        module = cls(matrix.shape[1], rule, **options)
        declaration = module.weight.rows.declaration
        if ids is None:
            declaration = dataclasses.replace(declaration, vocabulary=len(matrix))
        rows = TableRows(declaration, matrix)
        rows.replace(_ids_for(matrix, ids), matrix.to("cpu", copy=True))
        module.weight = TableParameter.of(rows)
        return module

    @classmethod
    def sharing(cls, module: "TableModule", **options: Any) -> Self:
        """Makes a module that reads and trains the table of another.

        Args:
            module: An `Embedding` or `EmbeddingBag`. The table keeps its name.
            **options: `padding_id` and `missing`, which default to those of `module`, and a bag's `mode` and
                `include_last_offset`.

        Returns:
            The module.
        """
        if not isinstance(module, TableModule):
            raise TypeError(f"sharing takes an Embedding or EmbeddingBag of paramhub.torch, not {module!r:.80}")
        if fixed := options.keys() & _OF_THE_TABLE:
            raise TypeError(f"{min(fixed)} belongs to the table, so only the module that declares it can set it")
        inherited: dict[str, Any] = {"padding_id": module.padding_id, "missing": module.missing}
        shared = cls(module.dim, **inherited | options)
        shared.weight, shared._borrows = module.weight, True
        return shared

    @property
    def table(self) -> Table:
        """The module's `ph.Table`, to assign, configure, delete or export rows. That of a deep copy is read-only."""
        return self._parameter.rows.table()

    @outside_graph
    def prefetch(self, *args: Any, stale: bool = False, **kwargs: Any) -> None:
        """Says what `forward` will get after the next step, so that those rows come with the step's reply.

        It changes no result, even if the hint is wrong.

        Args:
            *args: Those of `forward`.
            stale: Reads the rows now, in the background. They then miss that step.
            **kwargs: Those of `forward`.
        """
        prefetch([self], [self._read(*args, **kwargs)], stale)

    def reset_parameters(self) -> None:
        """Forgets all rows. A table that came from a matrix gets a new one, as `nn.Embedding` draws it."""
        rows = self._parameter.rows
        if rows.exists:
            rows.replace(np.empty(0, np.int64), torch.empty(0, self.dim, device="cpu"))
            if rows.vocabulary is not None and rows.can_be_matrix():
                nn.init.normal_(matrix := rows.matrix())
                if self.padding_id is not None:
                    matrix[self.padding_id] = 0

    def extra_repr(self) -> str:
        rule = self._parameter.rows.declaration.rule
        options = {
            "rule": rule,
            "padding_id": self.padding_id,
            "missing": "'zeros'" if self.missing != "init" else None,
        }
        return f"dim={self.dim}" + "".join(f", {key}={value}" for key, value in options.items() if value is not None)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assigning a matrix to `weight` makes that very parameter a table, so a tie to another module holds."""
        if name == "weight" and isinstance(param, nn.Parameter):
            if param.ndim != 2 or param.shape[1] != self.dim:
                raise ValueError(f"the weight of a table of dim {self.dim} cannot have the shape {tuple(param.shape)}")
            if not isinstance(param, TableParameter):
                make_table(param, self._parameter.rows.declaration)
        elif isinstance(param, TableParameter):
            raise RuntimeError(_NO_REPARAMETRISING)
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            raise RuntimeError(_NO_REPARAMETRISING)
        super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_anchor" in state["_parameters"]:
            _connection.migrate(state)
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(CANNOT_TRACE)

    @property
    def ids(self) -> torch.Tensor:
        """The stored ids in order, as the state dict has them. It reads the whole table."""
        rows = self._parameter.rows
        return torch.tensor(rows.copy().ids if rows.exists else [], dtype=torch.int64)

    @property
    def _parameter(self) -> TableParameter:
        if type(weight := self._parameters.get("weight")) is not TableParameter:
            raise RuntimeError(_NO_REPARAMETRISING if weight is None else CANNOT_TRANSFORM)
        return weight

    def _read(self, *args: Any, **kwargs: Any) -> Read:
        raise NotImplementedError

    def _look_up(self, *args: Any) -> torch.Tensor:
        refuse_tracing()
        return look_up([self], [self._read(*args)])[0]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A move changes where the outputs go. The parameter stays the same object, and no row is copied."""
        weight, self._parameters["weight"] = self._parameter, None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters["weight"] = weight
        weight.move(fn(weight.rows.like))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars=True)
        if isinstance(destination, StateWithTables):
            destination[f"{prefix}ids"] = marker = torch.empty(0)  # A wrapper may yet rename the key.
            marker.module = self  # type: ignore[attr-defined]
            return
        rows = self._parameter.rows
        del destination[f"{prefix}weight"]
        for name in () if keep_vars else (*self._parameters, *self._buffers):
            if f"{prefix}{name}" in destination:
                destination[f"{prefix}{name}"] = destination[f"{prefix}{name}"].detach()
        if rows.declaration.persistent:
            destination[f"{prefix}ids"], destination[f"{prefix}weight"] = rows.state()
            if rows.spec and (metadata := getattr(destination, "_metadata", {}).get(prefix[:-1])):
                metadata.update(table=rows.spec.name, seed=rows.spec.seed)

    def _load_from_state_dict(
        self,
        state: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        weight, self._parameters["weight"] = self._parameter, None
        try:
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        finally:
            self._parameters["weight"] = weight
        rows, keys = weight.rows, (f"{prefix}weight", f"{prefix}ids")
        if not rows.declaration.persistent:
            return
        unexpected[:] = [key for key in unexpected if key not in keys]
        if (matrix := state.get(keys[0])) is None:
            if metadata.get("version") != 1:
                missing.append(keys[0])
            return
        try:
            if not isinstance(matrix, torch.Tensor) or matrix.ndim != 2 or matrix.shape[1] != self.dim:
                found = f"shape {tuple(matrix.shape)}" if isinstance(matrix, torch.Tensor) else type(matrix).__name__
                raise ValueError(f"the table has dim {self.dim}, but the checkpoint has {found}")
            with torch.inference_mode(False):
                copied = matrix.detach().to("cpu", torch.promote_types(matrix.dtype, torch.float32), copy=True)
                rows.take_loaded(_ids_for(matrix, _as_saved(state.get(keys[1]), rows.vocabulary)), copied)
        except (TypeError, ValueError) as error:
            errors.append(f"cannot load {keys[0]}: {error}")
            return
        rows.initial_spec(metadata.get("table", prefix[:-1] or "embedding"), metadata.get("seed", 0))


_NO_REPARAMETRISING = (
    "a table's weight cannot be pruned, parametrised or removed, as its rows are outside the model; "
    "apply the function to the module's output instead, for example in a forward hook"
)


def make_table(parameter: nn.Parameter, declaration: Declaration) -> None:
    """Turns a matrix into a table that starts with its rows."""
    declaration = dataclasses.replace(declaration, vocabulary=len(parameter))
    if parameter.is_meta:
        moved = nn.Parameter(torch.empty(0, dtype=parameter.dtype, device="cpu"), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, moved)  # type: ignore[no-untyped-call]
        rows = TableRows(declaration, parameter)
    else:
        rows = TableRows(declaration, parameter)
        rows.replace(np.arange(len(parameter)), parameter.detach().cpu())
    TableParameter.in_place_of(parameter, rows)


def _as_saved(ids: Any, vocabulary: int | None) -> Any:
    """Averaging or converting all of a state dict makes floats of its ids. Only those of a matrix are still known."""
    if not isinstance(ids, torch.Tensor) or not ids.is_floating_point():
        return ids
    if ids.shape == (vocabulary,) and ids.allclose(torch.arange(len(ids), device=ids.device).to(ids.dtype)):
        return None
    raise TypeError(
        f"its ids have become {ids.dtype}. Leave the keys that end in '.ids' as they are, and combine only state dicts "
        "whose ids are equal"
    )


def _ids_for(matrix: torch.Tensor, ids: ArrayLike | torch.Tensor | None) -> np.ndarray:
    if ids is None:
        return np.arange(len(matrix))
    flat, shape = inputs.ids(ids.numpy(force=True) if isinstance(ids, torch.Tensor) else ids, 1)
    if shape != (len(matrix),):
        raise ValueError(f"{len(matrix):,} rows need as many ids, not ids of shape {shape}")
    return flat.copy()


class Embedding(TableModule):
    """`torch.nn.Embedding` with no vocabulary size: any int64 id has a row, in a table on the servers.

    The table is named by the module's path in the model, and `DistributedOptimizer` or `load` connects it. It is a
    parameter like any other, except that a step updates only the rows that it used, as `SparseAdam` does.

    Args:
        dim: The length of a row.
        rule: An optimiser of the table's own, such as `ph.rules.Adagrad(lr=0.05)`. If a parameter group holds the table
            too, the group's schedule scales the rule's `lr`. Without a rule, that group trains the table.
        init: Gives the row of an id that was never trained. Looking such an id up stores nothing.
        padding_id: An id that gives zeros and gets no gradient. In a table that came from a matrix it gives its row of
            that matrix, as in torch.
        missing: With "zeros", an id that was never trained gives zeros in `eval()` mode.
        min_count: An id is stored only once this many rounds have pushed it.
        max_rows: Past this number, the rows updated longest ago are evicted.
        expire_after: A row is evicted this many of the table's rounds after its last update.
        decay: Shrinks every stored row in each round, also the rows that no step uses.
        bits: The number of bits sent for each value: 32, 16 or 8.
        dtype: The type in which the servers store the rows: "float32", "bfloat16" or "float16".
        persistent: With False, the table stays out of the state dicts of the model and the optimiser, and a deep copy
            reads the live table. A table of more than 2 GiB needs it for those.
        **others: Options of torch's own module are refused, with a hint.
    """

    @outside_graph
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Looks rows up.

        Args:
            input: Ids in any shape, as a tensor or a NumPy array.

        Returns:
            The rows, in the shape `input.shape + (dim,)`.
        """
        return self._look_up(input)

    def _read(self, input: torch.Tensor) -> Read:
        if self.padding_id is None or self._parameter.rows.vocabulary is None:
            return Read(integers(input), self.dim, self.padding_id)
        read = Read(integers(input), self.dim, None)
        read.constant_id = self.padding_id
        return read


class EmbeddingBag(TableModule):
    """`torch.nn.EmbeddingBag` with no vocabulary size: it pools the rows of each bag of ids.

    An empty bag gives zeros. The arguments that are not listed are as in `Embedding`.

    Args:
        padding_id: An id that is left out of every bag.
        mode: "sum", "mean" or "max". The default is "sum", as in TorchRec, where torch's is "mean".
        include_last_offset: Whether `offsets` ends with the number of ids.
    """

    def __init__(
        self,
        dim: int,
        rule: Rule | None = None,
        init: _Initialiser = _DEFAULT_INIT,
        padding_id: int | None = None,
        mode: BagMode = "sum",
        *,
        include_last_offset: bool = False,
        missing: Literal["init", "zeros"] = "init",
        min_count: int | None = None,
        max_rows: int | None = None,
        expire_after: int | None = None,
        decay: Decay | None = None,
        bits: int | None = None,
        dtype: Literal["float32", "bfloat16", "float16"] | None = None,
        persistent: bool = True,
        **others: NoReturn,
    ) -> None:
        options: dict[str, Any] = {"min_count": min_count, "max_rows": max_rows, "expire_after": expire_after, **others}
        options |= {"missing": missing, "decay": decay, "bits": bits, "dtype": dtype, "persistent": persistent}
        super().__init__(dim, rule, init, padding_id, **options)
        self.mode: BagMode = limits.one_of("mode", mode, "sum", "mean", "max")
        self.include_last_offset = include_last_offset

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    @outside_graph
    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Looks rows up, and pools them.

        Args:
            input: A matrix with a bag of ids in each row, or all bags' ids one after another.
            offsets: For the latter, where each bag starts.
            per_sample_weights: A factor for each id, with the mode "sum".

        Returns:
            One row for each bag.
        """
        return self._look_up(input, offsets, per_sample_weights)

    def _read(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> Read:
        return BagRead(
            integers(input), self.dim, self.padding_id, self.mode, offsets, self.include_last_offset, per_sample_weights
        )
