"""From which link speed on `bits=` stops paying, beside DistributedDataParallel with its fp16 and PowerSGD hooks.

Two workers of one thread train an MLP of 2.1 million parameters with SGD and batches of 32, syncing every step. They
and the server are each in a network namespace with no route out, which takes `unshare` and iproute2. A token bucket
limits each worker's link, in both directions; the server's link has no limit, and no delay is added. At each speed the
same two processes run all contestants in turns. A figure is the median step in milliseconds. DDP uses gloo, and
PowerSGD has rank 4. The last row has each contestant's loss after the same batches.

With `--layers 6 --batch 512`, the backward pass is long enough to hide much of a push.
"""

import argparse
import copy
import os
import secrets
import statistics
import sys
import time

import torch
from hosts import APART, shell
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import paramhub as ph
from paramhub.torch import DistributedOptimizer

SERVER, WORKERS = "10.0.0.1", ["10.0.0.2", "10.0.0.3"]
WIDTH, LR, WARMUP = 1024, 0.05, 4


# This is the first process of its namespaces, so all others end with it. Its arguments are the workers' command.
LAUNCH = f"""
    mount -t tmpfs none /run
    ip netns add switch
    ip -n switch link add name bridge type bridge
    ip -n switch link set dev bridge up
    for host in {SERVER} {" ".join(WORKERS)}; do
        ip netns add $host
        ip -n switch link add port${{host: -1}} type veth peer name eth0 netns $host
        ip -n switch link set port${{host: -1}} master bridge up
        ip -n $host address add $host/24 dev eth0
        ip -n $host link set eth0 up
        ip -n $host link set lo up
    done
    export PARAMHUB_ADDRESS={SERVER}:7400 OMP_NUM_THREADS=1 TORCH_CPP_LOG_LEVEL=ERROR
    export MASTER_ADDR={WORKERS[0]} MASTER_PORT=7401 WORLD_SIZE=2 GLOO_SOCKET_IFNAME=eth0
    ip netns exec {SERVER} "$1" -m paramhub serve --workers 2 --listen $PARAMHUB_ADDRESS &>/dev/null &
    RANK=1 ip netns exec {WORKERS[1]} "$@" &
    RANK=0 ip netns exec {WORKERS[0]} "$@"
"""


def limit(host, megabits):
    """The bucket holds a millisecond of traffic, and at least the 64 KB that the kernel sends as one packet."""
    bucket = f"root tbf rate {megabits}mbit burst {max(megabits * 125, 70_000)} limit 20m"
    shell(f"tc -n {host} qdisc replace dev eth0 {bucket}; tc -n switch qdisc replace dev port{host[-1]} {bucket}")


def contestants(worker, layers):
    """A model and its optimiser for each name. All start from the same weights."""
    torch.manual_seed(0)
    hidden = (each for _ in range(layers) for each in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
    start = nn.Sequential(*hidden, nn.Linear(WIDTH, 10))
    for bits in 32, 16, 8, 2:
        name, model = f"{bits} bits", copy.deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), LR)
        yield name, (model, DistributedOptimizer(optimizer, nn.ModuleDict({name: model}), worker, bits=bits))
    hooks = {
        "DDP": None,
        "DDP fp16": (None, default_hooks.fp16_compress_hook),
        "PowerSGD": (powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook),
    }
    for name, hook in hooks.items():
        # With several buckets, PowerSGD's chained all-reduces can deadlock on gloo.
        buckets = {"bucket_cap_mb": 100} if name == "PowerSGD" else {}
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(start), gradient_as_bucket_view=True, **buckets)
        if hook:
            model.register_comm_hook(*hook)
        yield name, (model, torch.optim.SGD(model.parameters(), LR, fused=True))


def step(model, optimizer, inputs):
    """The milliseconds that it took, and the loss."""
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1))
    loss.backward()
    optimizer.step()
    return (time.perf_counter() - start) * 1e3, loss.item()


def work(worker, speeds, layers, batch):
    def show(label, cells):
        if worker.rank == 0:
            print(f"{label:>8}" + "".join(f"{cell:>10}" for cell in cells), flush=True)

    def turn(steps):
        """The results of some steps for each contestant. The first is left out, as it starts on an idle link."""
        return [[step(*each, inputs) for _ in range(1 + steps)][1:] for each in models.values()]

    models = dict(contestants(worker, layers))
    inputs = torch.randn(batch, WIDTH, generator=torch.Generator().manual_seed(worker.rank))
    turn(WARMUP)
    show("Mb/s", models)
    for megabits in speeds:
        limit(WORKERS[worker.rank], megabits)
        turns = [turn(1) for _ in range(3)] if megabits < 1000 else [turn(3) for _ in range(4)]
        results = [[result for each in column for result in each] for column in zip(*turns, strict=True)]
        show(megabits, [f"{statistics.median(ms for ms, _ in each):.1f}" for each in results])
    show("loss", [f"{each[-1][1]:.4f}" for each in results])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speeds", type=int, nargs="*", default=[100, 1000, 2500, 10_000], help="in Mb/s")
    parser.add_argument("--layers", type=int, default=2, help="of a million parameters each")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.worker:
        command = [*APART, "bash", "-ec", LAUNCH, "launch", sys.executable, *sys.argv, "--worker"]
        os.execvpe(command[0], command, os.environ | {"PARAMHUB_TOKEN": secrets.token_hex()})
    distributed.init_process_group("gloo")
    with ph.connect() as worker:
        work(worker, args.speeds, args.layers, args.batch)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
