"""Serves recommendations over HTTP from a folder of checkpoints, and stays current with it.

python serve.py checkpoints --port 8000
curl 'localhost:8000/recommendations?user=1&history=1196&history=260&k=3'
"""

import argparse
import math
from typing import Annotated

import uvicorn
from fastapi import FastAPI, HTTPException, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from pydantic import BaseModel, Field
from towers import TwoTowers

import paramhub.torch

Id = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class Request(BaseModel, extra="forbid"):
    user: Id
    history: list[Id] = Field([], max_length=1000)
    k: int = Field(10, ge=1, le=1000)


class FollowerMetrics:
    def __init__(self, follower):
        self.follower = follower

    def collect(self):
        status = self.follower.status()
        yield GaugeMetricFamily("model_error", "1 while the follower cannot keep up", status.error is not None)
        if status.age is not None:
            yield GaugeMetricFamily("model_round", "The round that is served", status.round)
            yield GaugeMetricFamily("model_age_seconds", "The time since that round was applied", status.age)
        for name, counts in ("read", status.ids_read), ("unknown", status.ids_unknown):
            family = CounterMetricFamily(f"model_ids_{name}", f"The ids that were {name}", labels=["table"])
            for table, count in counts.items():
                family.add_metric([table], count)
            yield family


def new_app(model, follower):
    app, registry = FastAPI(), CollectorRegistry()
    registry.register(FollowerMetrics(follower))
    latency = Histogram("request_seconds", "The time to recommend", registry=registry)

    @app.get("/health")
    def health():
        if (status := follower.status()).round is None:
            raise HTTPException(503, status.error or "the folder has no checkpoint yet")
        return status._asdict()

    @app.get("/recommendations")
    def recommendations(request: Annotated[Request, Query()]):
        health()
        with latency.time(), follower.read() as served:  # The query and the search see one round.
            (ids,), (scores,) = model.recommend([request.user], [request.history], request.k)
            found = zip(ids.tolist(), scores.tolist(), strict=True)
            items = [{"item": item, "score": score} for item, score in found if math.isfinite(score)]
            return {"round": served.round, "items": items}

    @app.get("/metrics")
    def metrics():
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    model = TwoTowers().eval()
    with paramhub.torch.follow(model, args.checkpoints) as follower:
        uvicorn.run(new_app(model, follower), host=args.host, port=args.port, access_log=False)


if __name__ == "__main__":
    main()
