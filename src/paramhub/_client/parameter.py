"""What `Table` and `Tensor` have in common."""

from typing import Any, Generic, TypeVar

from paramhub._client.session import Session
from paramhub._client.set_up import Call
from paramhub._core import limits
from paramhub._core.declaration import configured_change
from paramhub._core.function import Bound, Function, require_matching
from paramhub._core.spec import TableSpec, TensorSpec
from paramhub._protocol import values
from paramhub._protocol.queries import Compute
from paramhub._transport.link import ShardRequest
from paramhub._transport.memory import Buffer

_Spec = TypeVar("_Spec", TableSpec, TensorSpec)


class Parameter(Generic[_Spec]):
    """Base class of the handles through which users read and change a parameter."""

    def __init__(self, session: Session, spec: _Spec) -> None:
        self._session = session
        self._spec: _Spec = spec

    @property
    def name(self) -> str:
        """The name that it was declared with."""
        return self._spec.name

    def configure(self, /, **settings: Any) -> None:
        """Changes settings of the rule on every server. They are saved with the parameter.

        A worker's settings hold from its current step on, and the driver's from the next round. If workers differ
        within a round, the lowest rank wins.

        Args:
            **settings: New values, such as `lr=0.01`.
        """
        self._session.configure(self.name, lambda spec: configured_change(spec.rule, settings))

    def compute(self, function: Function | Bound, /, *args: Any, slot: int | None = None, **kwargs: Any) -> Any:
        """Runs a function over the stored values on the servers, so that only its results travel.

        Args:
            function: One of `ph.functions`, or your own `@ph.function`. An exception in it is raised here, with its
                traceback, and changes nothing.
            *args: The function's own arguments. A table, or a tensor of the same shape, arrives as its matching chunk.
            slot: Runs it over this slot of the optimiser's state instead.
            **kwargs: Likewise, by keyword.

        Returns:
            The function's merged result.

        Examples:
            >>> a, b = worker.tensor("a", [1, 2], ph.rules.Add()), worker.tensor("b", [3, 4], ph.rules.Add())
            >>> a.compute(ph.functions.dot, other=b)
            11.0
        """
        if isinstance(function, Bound):
            args, kwargs = function.args + args, function.kwargs | kwargs
            function = function.function
        if not isinstance(function, Function):
            raise TypeError(f"compute takes a function made with @ph.function(...), not {function!r:.80}")
        try:
            function.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__name__} takes {function.__signature__}: {error}") from None
        session, given = self._session, dict[int | str, Any](enumerate(args)) | kwargs
        operands = [(place, each.name) for place, each in given.items() if isinstance(each, Parameter)]
        for place, _ in operands:
            operand, given[place] = given[place], None
            if operand._session is not session:
                raise ValueError(f"{operand!r} is not from the same worker, cluster or model as {self!r}")
            require_matching(self._spec, operand._spec)
        query = Compute(self.name, function.key, None if slot is None else limits.whole("slot", slot), operands)
        plain = [given[place] for place in range(len(args))], {keyword: given[keyword] for keyword in kwargs}
        arguments = [Buffer(values.encode(plain))]
        session.publish(function)

        def build(shards: int) -> list[ShardRequest]:
            return [ShardRequest(shard, query, arguments) for shard in range(shards)]

        encoded = None
        if function.writes:
            call = Call(self.name, f"{function.key} {query.slot}{operands or ''}", (arguments[0].array,))
            encoded = session.editor.perform(lambda _, shards: build(shards), results=True, call=call)
        if encoded is None:  # A writing function that repeats the set-up still gives results, from a copy of the rows.
            encoded = [extras[0] for _, extras in session.reader.query(build, state=slot is not None)]
        results = [result for each in encoded for result in values.decode_each(each)]
        if function.merge:
            return function.merge(results)
        return results if any(result is not None for result in results) else None

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"{self!r} works in this process only; a worker opens it by its name")

    def __repr__(self) -> str:
        return f"<{self.name!r}: {self._spec}>"
