"""Run by `test_engines`."""

import os
import runpy

import numpy as np
import pytest
from engine_contract import Contract
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession

import paramhub as ph


@pytest.fixture(scope="module", autouse=True)
def spark():
    os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"  # half the CPU time of a short life
    settings = {"spark.ui.enabled": False, "spark.sql.execution.arrow.maxRecordsPerBatch": 7}
    with SparkSession.builder.master("local[5]").config(map=settings).getOrCreate() as session:
        yield session


@pytest.fixture(autouse=True)
def frees_all_and_leaves_the_session_running(spark):
    yield
    context = spark.sparkContext
    context._jsc.sc().listenerBus().waitUntilEmpty()
    assert not context.statusTracker().getActiveJobsIds()
    assert context._jsc.getPersistentRDDs().isEmpty()


class TestSpark(Contract):
    engine, scheduler = "spark", "pyspark.daemon"


def gradients(model, x, y, weight):
    return {"w": x.T @ ((x @ model["w"] - y) * weight) / len(y)}


def fit(cluster, data):
    return ph.fit(cluster, {"w": np.zeros(3)}, gradients, data, rule=ph.rules.SGD(lr=0.1), batch_size=8).model["w"]


def test_a_frame_trains_as_its_arrays_do_and_a_bad_one_is_refused(spark):
    random = np.random.default_rng(0)
    x, y, weight = random.normal(size=(45, 3)), random.normal(size=45), random.integers(1, 4, size=45)
    rows = list(zip(map(Vectors.dense, x), y.tolist(), weight.tolist(), strict=True))
    with ph.Cluster(workers=2, servers=1, engine="spark") as cluster:
        frame = spark.createDataFrame(spark.sparkContext.parallelize(rows, 3), ["x.0", "y", "y"])
        from_frame = fit(cluster, frame)

        for column, kind, message in [
            ("nullif(id, 3)", ValueError, "column 'bad' holds a null"),
            ("sequence(0, id div 7)", ValueError, "column 'bad' has 1 values in one row and 2 in another"),
            ("string(id)", TypeError, "column 'bad' is of type string"),
        ]:
            with pytest.raises(kind, match=message):
                fit(cluster, spark.range(10, numPartitions=1).selectExpr(f"{column} AS bad"))
    with ph.Cluster() as local:
        assert fit(local, (x, y, weight)).tobytes() == from_frame.tobytes()
        with pytest.raises(ValueError, match='engine="spark"'):
            fit(local, frame)


def test_the_pages_example(examples):
    assert runpy.run_path("with_spark.py", run_name="__main__")["fitted"].model["w"] == pytest.approx([2, -1], abs=0.01)
