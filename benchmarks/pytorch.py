"""paramhub.torch beside what PyTorch itself offers, with two workers: python benchmarks/pytorch.py

DeepFM: the model of examples/deepfm.py, with batches of 512 a worker and Zipf ids in seven columns, against the same
model on a synchronous torch.distributed.rpc server. That peer gets row numbers for ids, so it pays for no look-up; it
merges repeated ids, and makes two calls a step. MLP: that of examples/fashion_mlp.py, with batches of 64 a worker,
against DistributedDataParallel on gloo, with the fused Adam.

The same two processes, of one thread each, run the contestants in turns, so that all see the same machine. A figure is
the median over the turns of the mean step. RPC runs over sockets and over shared memory, and the better one counts. The
latter runs last and alone, as its threads spin even while it is idle. All must end at paramhub's loss. The exit status
is 1 on a miss.
"""

import argparse
import contextlib
import copy
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn
from torch.distributed import rpc

import paramhub as ph
from paramhub.torch import DistributedOptimizer, Embedding

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import deepfm
import fashion_mlp

WORKERS, TARGET = 2, 1.5
VALUES = [365, 16, 4000, 4000, 3, 100, 20]  # distinct ids in each column, as in the flights
TRANSPORTS = {"tcp": {"_transports": ["uv"], "_channels": ["basic"]}, "shm": {}}
ROWS_LR, DENSE_LR, ROW_START = 0.05, 1e-3, 0.01


class RpcServer:
    """Adagrad on rows and Adam on one flat vector, once both workers' gradients are in."""

    instance = None

    def __init__(self):
        self.rows = torch.full((sum(VALUES), 1 + deepfm.FACTORS), ROW_START)
        self.squares = torch.zeros_like(self.rows)
        self.dense = nn.utils.parameters_to_vector(new_deepfm().deep.parameters()).detach()
        self.adam = torch.optim.Adam([self.dense], DENSE_LR, fused=True)
        self.lock, self.pushes, self.round = threading.Lock(), [], torch.futures.Future()

    @staticmethod
    def pull(ids):
        return RpcServer.instance.rows.index_select(0, ids)

    @staticmethod
    @rpc.functions.async_execution
    def push(*gradients):
        self = RpcServer.instance
        with self.lock:
            self.pushes.append(gradients)
            done = self.round
            if len(self.pushes) == WORKERS:
                self.update(*zip(*self.pushes, strict=True))
                self.pushes, self.round = [], torch.futures.Future()
                done.set_result(self.dense)
        return done

    def update(self, ids, row_grads, dense_grads):
        ids, inverse = torch.cat(ids).unique(return_inverse=True)
        grad = torch.zeros(len(ids), self.rows.shape[1]).index_add_(0, inverse, torch.cat(row_grads)).div_(WORKERS)
        squares = self.squares.index_select(0, ids).addcmul_(grad, grad)
        self.squares.index_copy_(0, ids, squares)
        self.rows.index_copy_(0, ids, self.pull(ids).addcdiv_(grad, squares.sqrt_().add_(1e-10), value=-ROWS_LR))
        self.dense.grad = sum(dense_grads) / WORKERS
        self.adam.step()


class RpcRows(nn.Module):
    def forward(self, ids):
        self.ids, inverse = ids.unique(return_inverse=True)
        self.pulled = rpc.rpc_sync("server", RpcServer.pull, (self.ids,)).requires_grad_()
        return self.pulled.index_select(0, inverse.flatten()).view(*ids.shape, -1)


class RpcOptimizer:
    def __init__(self, model):
        self.rows, self.dense, self.zero_grad = model.rows, list(model.deep.parameters()), model.zero_grad

    def step(self):
        gradients = self.rows.ids, self.rows.pulled.grad, torch.cat([each.grad.flatten() for each in self.dense])
        nn.utils.vector_to_parameters(rpc.rpc_sync("server", RpcServer.push, gradients), self.dense)


def new_deepfm():
    torch.manual_seed(0)
    return deepfm.DeepFM(len(VALUES))


@contextlib.contextmanager
def rpc_session(name, rank, folder, transport):
    warnings.filterwarnings("ignore", "You are using a Backend")  # of torch's RPC, about its own code
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/{transport}", num_worker_threads=2, **TRANSPORTS[transport]
    )
    rpc.init_rpc(name, rank=rank, world_size=WORKERS + 1, rpc_backend_options=options)
    yield
    rpc.shutdown()  # it waits for the others


def serve_rpc(folder):
    for transport in TRANSPORTS:
        RpcServer.instance = RpcServer()
        with rpc_session("server", WORKERS, folder, transport):
            pass


def deepfm_steps(model, optimizer, rank):
    def batch():
        ids = np.stack([random.zipf(1.1, deepfm.BATCH) % count for count in VALUES], axis=1)
        labels = ids[:, 1] % 2 ^ (random.random(deepfm.BATCH) < 0.2)
        return torch.from_numpy(ids + np.cumsum([0, *VALUES[:-1]])), torch.from_numpy(labels).float()

    def loss(model, ids, labels):
        logits, penalty = model(ids)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels) + 3e-3 * penalty

    random = np.random.default_rng(rank)
    return stepping(model, optimizer, loss, [batch() for _ in range(500)])


def deepfm_on_paramhub(worker):
    model = new_deepfm()
    model.rows = Embedding(1 + deepfm.FACTORS, ph.rules.Adagrad(lr=ROWS_LR), ph.init.Constant(ROW_START))
    optimizer = DistributedOptimizer(torch.optim.Adam(model.parameters(), DENSE_LR), model, worker)
    return {("DeepFM", "paramhub"): deepfm_steps(model, optimizer, worker.rank)}


def deepfm_on_rpc(rank, transport):
    model = new_deepfm()
    model.rows = RpcRows()
    return {("DeepFM", f"RPC {transport}"): deepfm_steps(model, RpcOptimizer(model), rank)}


def mlp_contestants(worker):
    def loss(model, images, labels):
        return nn.functional.cross_entropy(model(images), labels)

    images = torch.from_numpy(np.random.default_rng(worker.rank).standard_normal((500, 64, 784), np.float32))
    batches, ours = [(each, each[:, :10].argmax(1)) for each in images], fashion_mlp.new_model()
    theirs = nn.parallel.DistributedDataParallel(copy.deepcopy(ours), gradient_as_bucket_view=True)
    optimizer = DistributedOptimizer(torch.optim.Adam(ours.parameters(), DENSE_LR), ours, worker)
    return {
        ("MLP", "paramhub"): stepping(ours, optimizer, loss, batches),
        ("MLP", "DDP"): stepping(theirs, torch.optim.Adam(theirs.parameters(), DENSE_LR, fused=True), loss, batches),
    }


def stepping(model, optimizer, loss_of, batches):
    """Takes a step at each `next`, and gives its loss."""
    for batch in itertools.cycle(batches):
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        optimizer.step()
        yield loss.item()


def race(worker, contestants, turns, steps):
    """The seconds a step and the last turn's mean loss, by contestant."""
    seconds, losses = {name: [] for name in contestants}, {}
    for _ in range(1 + turns):  # the first warms up
        for name, contestant in contestants.items():
            worker.barrier()
            start = time.perf_counter()
            losses[name] = statistics.mean(itertools.islice(contestant, steps))
            seconds[name].append((time.perf_counter() - start) / steps)
    return {name: (statistics.median(times[1:]), losses[name]) for name, times in seconds.items()}


def measure(worker, folder, turns, steps):
    rank = worker.rank
    with rpc_session(f"worker-{rank}", rank, folder, "tcp"):
        results = race(worker, deepfm_on_paramhub(worker) | deepfm_on_rpc(rank, "tcp"), turns, steps)
        distributed.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=WORKERS)
        results |= race(worker, mlp_contestants(worker), turns, steps)
    with rpc_session(f"worker-{rank}", rank, folder, "shm"):
        results |= race(worker, deepfm_on_rpc(rank, "shm"), turns, steps)
    distributed.destroy_process_group()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--steps", type=int, default=50, help="in each turn")
    args = parser.parse_args()

    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with ph.Cluster(workers=WORKERS) as cluster, tempfile.TemporaryDirectory() as folder:
        server = multiprocessing.get_context("spawn").Process(target=serve_rpc, args=(folder,), daemon=True)
        server.start()
        results = cluster.run(measure, folder, args.turns, args.steps)[0]
        server.join()

    print(f"torch {torch.__version__}, {len(os.sched_getaffinity(0))} cores, {WORKERS} workers")
    for (model, system), (step, loss) in sorted(results.items()):
        rate = WORKERS * (deepfm.BATCH if model == "DeepFM" else 64) / step
        print(f"{model:7}{system:10}{step * 1e3:7.2f} ms a step{rate:10,.0f} examples/s   loss {loss:.4f}")
        if abs(loss / results[model, "paramhub"][1] - 1) > 0.02:
            sys.exit("the losses differ, so these did not do the same work")
    seconds = {name: step for name, (step, _) in results.items()}
    ratio = min(seconds["DeepFM", f"RPC {transport}"] for transport in TRANSPORTS) / seconds["DeepFM", "paramhub"]
    print(f"DeepFM: {ratio:.2f} times as fast as torch RPC; target {TARGET}: {'met' if ratio >= TARGET else 'MISSED'}")
    print(f"MLP: {seconds['MLP', 'DDP'] / seconds['MLP', 'paramhub']:.2f} times as fast as DDP; no target")
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    import pytorch  # RPC finds functions by their module's name, which must be the same in every process

    pytorch.main()
