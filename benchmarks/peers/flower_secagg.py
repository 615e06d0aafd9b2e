"""Times a round of Flower's SecAgg+ with 8 clients and a million values, on its own simulation engine.

It needs `pip install flwr ray`. Run it in a network namespace with only loopback, beside `algorithms.py secure`.
"""

import os
import statistics
import time

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "RAY_USAGE_STATS_ENABLED": "0"}

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.simulation import run_simulation

CLIENTS, VALUES, ROUNDS = 8, 1_000_000, 5
server, ends = ServerApp(), []


class Client(NumPyClient):
    def fit(self, parameters, config):
        return [np.full(VALUES, 0.5, np.float32)], 1000, {}


def note_end(round, arrays, config):
    assert not round or np.allclose(arrays[0], 0.5, atol=1e-3)
    ends.append(time.perf_counter())


@server.main()
def _(grid, context):
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        evaluate_fn=note_end,
        initial_parameters=ndarrays_to_parameters([np.zeros(VALUES, np.float32)]),
    )
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=5))
    workflow(grid, LegacyContext(context, ServerConfig(num_rounds=ROUNDS), strategy))


if __name__ == "__main__":
    client = ClientApp(client_fn=lambda context: Client().to_client(), mods=[secaggplus_mod])
    run_simulation(server, client, CLIENTS, backend_config={"client_resources": {"num_cpus": 1}})
    print(f"{1e3 * statistics.median(np.diff(ends)[1:]):.0f} ms a round")
