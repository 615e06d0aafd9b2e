"""`fit`: it checks the arguments, and runs the workers' loop while the driver serves them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from paramhub._client import inputs
from paramhub._client.adapter import pull_into, spec_of
from paramhub._cluster.adapter import ClusterAdapter
from paramhub._cluster.cluster import Cluster
from paramhub._core import limits
from paramhub._core.errors import Error
from paramhub._core.rule import Rule, checked_rule, require_room
from paramhub._core.settings import BSP
from paramhub._core.spec import TensorSpec
from paramhub._fit import examples
from paramhub._fit.examples import Partition, Scheme
from paramhub._fit.job import Average, FitTensors, Gradients, Job, Load
from paramhub._fit.layout import Aggregate, Layout, Model
from paramhub._fit.schedule import Balance, Schedule
from paramhub._fit.service import FitService
from paramhub._fit.training import train
from paramhub._store.arrays import Floats


@dataclass(frozen=True)
class Fitted:
    """The result of `fit`.

    Attributes:
        model: The trained float32 arrays, by name.
        history: What `validate` returned after each epoch.
    """

    model: Model
    history: list[dict[str, Any]]


def fit(
    cluster: Cluster,
    model: Mapping[str, ArrayLike],
    gradients: Gradients,
    data: Any,
    *,
    rule: Rule | None = None,
    aggregate: Aggregate | None = None,
    epochs: int = 1,
    batch_size: int = 64,
    local_steps: int | Literal["epoch"] = 1,
    average: Average = False,
    partition: Scheme = "contiguous",
    balance: Balance | None = None,
    warmup: int = 0,
    validate: Callable[[Model], Mapping[str, Any]] | None = None,
    bits: int = 32,
    secure: bool = False,
    secure_range: float | None = None,
) -> Fitted:
    """A whole training loop for a model of dense arrays, given a function of its gradients.

    A later fit on the same cluster keeps the optimiser's state only if `model` is the model that the cluster holds. A
    cluster that resumes from a checkpoint goes on where the fit was.

    Args:
        cluster: The cluster to train on.
        model: A dict of arrays to start from. It is not changed.
        gradients: `gradients(model, *batch)` returns a dict of the gradients of the batch's mean loss. If it returns
            `(loss, gradients)`, the loss goes into `stats.metrics["loss"]`.
        data: A tuple of arrays with a row for each example; or `load(rank, size)`, which returns a worker's tuple on
            that worker; or a Spark DataFrame.
        rule: The optimiser, which the servers run on the mean of the gradients, weighted by examples.
        aggregate: In place of a rule, `aggregate(model, gradients)` returns the new model. It runs on one server.
        epochs: The number of passes over the data.
        batch_size: The examples in each worker's batch.
        local_steps: The batches in a step, or "epoch". Within a step, a worker updates its own copy of the model.
        average: With False, a worker pushes the sum of its step's gradients. With True it pushes its model, and the
            servers average the models. "state" also averages the optimiser's state. Averaging needs BSP.
        partition: How a tuple is split: "contiguous", "round_robin", "random", or "overlap", which gives every worker
            all of it in an order of its own. For other data, "random" shuffles each part where it is.
        balance: Gives all workers the same number of batches an epoch. With "min", "mean" or "max" it is that of such a
            part, and workers cycle through their data. With "scale", each part is cut into as many batches as the mean
            part has.
        warmup: The batches that rank 0 first trains alone.
        validate: `validate(model)` runs in this process after each epoch, and returns a dict. Its numbers go into
            `stats.metrics` as "validation NAME".
        bits: The number of bits sent for each value.
        secure: Masks what the workers push, so that the servers learn only each round's sum.
        secure_range: The largest absolute value that a secure push may have. By default, 8.

    Returns:
        The trained model, and the results of `validate`.

    Raises:
        WorkerFailed: A worker died, or `gradients` raised an exception.
    """
    if not isinstance(cluster, Cluster):
        raise TypeError(f"fit takes a ph.Cluster first, not {cluster!r:.80}")
    _require_function("gradients", gradients)
    if validate is not None:
        _require_function("validate", validate)
    if balance is not None:
        limits.one_of("balance", balance, "min", "mean", "max", "scale")
    range = inputs.secure_range(secure, secure_range)
    if range and (warmup or average == "state"):
        cause = "rank 0 would push alone" if warmup else "the state has values beyond any one range"
        raise ValueError(f"secure=True cannot have {'warmup' if warmup else f'average={average!r}'}, as {cause}")
    schedule_for = functools.partial(
        Schedule,
        epochs=limits.whole("epochs", epochs, 1),
        batch_size=limits.whole("batch_size", batch_size, 1),
        local_steps=_local_steps(local_steps),
        balance=balance,
        warmup=limits.whole("warmup", warmup),
        secure=bool(range),
    )
    scheme: Scheme = limits.one_of("partition", partition, "contiguous", "round_robin", "random", "overlap")
    layout = Layout.of(model, joined=aggregate is not None)
    initial = _initial(layout, model)
    bits = inputs.bits(bits, "a tensor", 32, 16, 8, 4, 2, 1) or 32
    parameters = FitTensors(layout, _rule(layout, rule, aggregate), _average(cluster, average), bits, range)
    stale = _stale(cluster, parameters, initial)

    def validate_latest() -> object:
        return validate and validate(layout.model(_pull(cluster, layout)))

    with (
        _source(cluster, data, scheme) as (parts, load),
        FitService(cluster, parts, initial, stale, schedule_for, validate_latest) as service,
    ):
        try:
            cluster.run(train, Job(service.stub, parameters, gradients, load, scheme == "random", validate is not None))
        except Error:
            if service.failure is None:
                raise
    if service.failure is not None:
        raise service.failure
    return Fitted(layout.model(_pull(cluster, layout)), service.history)


def _require_function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r:.80}")


def _local_steps(value: object) -> int | Literal["epoch"]:
    if not isinstance(value, str):
        return limits.whole("local_steps", value, 1)
    if value != "epoch":
        raise ValueError(f"local_steps must be a number of batches or 'epoch', not {value!r:.80}")
    return "epoch"


def _initial(layout: Layout, model: Mapping[str, ArrayLike]) -> list[Floats]:
    initial = layout.flatten(model, "model")
    for name, values in layout.model(initial).items():
        if not np.isfinite(values).all():
            raise ValueError(f"model[{name!r}] has NaN or infinity")
    return initial


def _rule(layout: Layout, rule: object, aggregate: Aggregate | None) -> Rule:
    if (rule is None) == (aggregate is None):
        given = "neither" if rule is None else "both"
        raise ValueError(f"fit needs either a rule, such as rule=ph.rules.SGD(lr=0.1), or aggregate; it got {given}")
    if aggregate is not None:
        _require_function("aggregate", aggregate)
        return layout.rule_of(aggregate)
    return checked_rule(rule)


def _average(cluster: Cluster, average: object) -> Average:
    if not isinstance(average, bool | np.bool | str) or average not in (False, True, "state"):
        raise ValueError(f"average must be False, True or 'state', not {average!r:.80}")
    if average and not isinstance(sync := ClusterAdapter(cluster).config.sync, BSP):
        raise ValueError(f"average={average!r} needs a cluster with sync=ph.BSP(), not {sync}")
    return "state" if average == "state" else bool(average)


def _stale(cluster: Cluster, parameters: FitTensors, initial: list[Floats]) -> list[str]:
    """The tensors to create again: all that exist, unless they already hold exactly the initial model."""
    shapes = parameters.shapes
    existing = [name for name in shapes if name in cluster]
    for name in existing:
        spec, wanted = spec_of(cluster[name]), parameters.server_rule(name)._spec
        if not isinstance(spec, TensorSpec) or (spec.shape, spec.rule.name) != (shapes[name], wanted.name):
            raise ValueError(
                f"{name!r} is {spec} in this cluster, but this fit needs shape {shapes[name]} with {wanted.name}; "
                "use a new Cluster, or other names"
            )
        require_room(spec.rule, wanted)
    complete = parameters.layout.tensors.keys() <= set(existing)
    return [] if complete and all(map(np.array_equal, _pull(cluster, parameters.layout), initial)) else existing


def _pull(cluster: Cluster, layout: Layout) -> list[Floats]:
    tensors = [cluster[name] for name in layout.tensors]
    values = [np.empty(tensor.shape, np.float32).reshape(-1) for tensor in tensors]
    pull_into(tensors, values)
    return values


@contextlib.contextmanager
def _source(cluster: Cluster, data: Any, scheme: Scheme) -> Iterator[tuple[Partition | None, Load | None]]:
    """Either the parts that the driver hands out, or what loads them on the workers."""
    adapter = ClusterAdapter(cluster)
    is_frame = type(data).__module__.startswith("pyspark.sql")
    if not (is_frame or callable(data)):
        arrays, config = examples.checked(data, "data"), adapter.config
        if not examples.count(arrays):
            raise ValueError("the data has no examples")
        yield Partition(arrays, scheme, config.workers, config.seed), None
    elif scheme in ("round_robin", "overlap"):
        raise ValueError(
            f"partition={scheme!r} needs the data as a tuple of arrays; data that workers load cannot be repartitioned"
        )
    elif is_frame:
        from paramhub._engines.spark_rows import loader

        with loader(data, adapter.engine, adapter.config.workers) as load:
            yield None, load
    else:
        yield None, data
