"""Fuzzes our own parsers with atheris (`pip install atheris`), in this process. Any crash is a finding.

    python tools/fuzz.py TARGET -max_total_time=60

requests     what a server parses, and then does with the request
coordinator  what the coordinator parses, and then does with the messages
manifest     a manifest whose checksum is right, and then the loading of what it names
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import atheris
import msgspec
import numpy as np

with atheris.instrument_imports(include=["paramhub"], exclude=["paramhub._store", "paramhub.rules"]):
    from paramhub._server.holdings import Holdings

    import paramhub as ph
    from paramhub._checkpoint import manifest
    from paramhub._coordinator.loop import Loop
    from paramhub._coordinator.service import _Coordinator
    from paramhub._messages import control, queries, values
    from paramhub._settings import ClusterConfig
    from paramhub._spec import Change, TableSpec, TensorSpec
    from paramhub._stats import Recorder
    from paramhub._wire.channel import frame, parse

SAVED = Path(__file__).parents[1] / "tests" / "core" / "saved_v1"
TABLE = TableSpec("t", 2, ph.rules.Adam()._spec, "mean", ph.init.Normal()._spec(), 0, min_count=2, max_rows=9)
TENSOR = TensorSpec("w", (2, 3), ph.rules.SGD(momentum=0.5)._spec, "mean")


def requests(_):
    decoder, nothing = msgspec.msgpack.Decoder(queries.Request), np.empty(0, np.uint8)

    def arrays(blobs):
        return [np.arange(size % 256, dtype=np.uint8) for _, size in blobs]

    def fuzz(data):
        try:
            request = parse(decoder, data)
        except ConnectionError:
            return
        holdings = Holdings(0, 1, Recorder("server 0"))
        for spec, initial in ((TABLE, nothing), (TENSOR, np.zeros(24, np.uint8))):
            holdings.answer(1, queries.Stage(1, queries.Create(spec)), [nothing, initial], [])
            holdings.perform((1, 1), 1)
        inputs = [values.encode([[2.0], {}])] if len(request.inputs) == 1 and request.need else arrays(request.inputs)
        with contextlib.suppress(Exception):  # the server answers with the exception; only a crash is a finding
            holdings.answer(1, request.query, inputs, arrays(request.outputs))
        if isinstance(request.query, queries.Stage) and isinstance(request.query.action, queries.Step):
            holdings.apply_round(control.Round(0, [((1, request.query.number), 1.0)], []), 2)
        else:
            holdings.perform((1, 1), 2)

    pair, scale = [(-1, 24), (-1, 24)], queries.Compute("w", ph.functions.scale.key, 0)
    actions = [queries.Step(["t"]), queries.Assign("w"), queries.Create(TABLE), queries.Create(TENSOR)]
    seeds = [queries.Request(0, queries.Stage(1, action), pair, []) for action in actions]
    seeds += [queries.Request(1, query, pair[:1], []) for query in (scale, queries.Stage(1, scale))]
    reads = [queries.PullRows("t", False), queries.PullPieces([("w", 0, -1)]), queries.ReadChunk("t", 0)]
    seeds += [queries.Request(0, query, pair[:1], pair[:1]) for query in reads]
    return fuzz, [msgspec.msgpack.encode(seed) for seed in seeds]


class Peer:
    privileged, idle, on_close, on_message = False, True, None, None

    def send(self, message):
        frame(message)

    def close(self):
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()

    def ignore(self, *_):
        pass

    send_frame = stop_reading = has_beaten = ignore


def coordinator(_):
    decoder, loop = msgspec.msgpack.Decoder(list[tuple[int, control.ToCoordinator | None]]), Loop()

    def fuzz(data):
        try:
            messages = parse(decoder, data)
        except ConnectionError:
            return
        sync = (ph.BSP(), ph.SSP(1), ph.BSP(backups=1), ph.ASP())[len(data) % 4]
        service = _Coordinator(loop, ClusterConfig(2, 1, sync, 0, "auto", 1.0, None, 1), 0, None, None)
        peers = [Peer() for _ in range(8)]
        for number, message in messages:
            peer = peers[number % 8]
            if message is None:
                peer.close()
                peers[number % 8] = Peer()
                service.tick()
            else:
                (peer.on_message or service.handle)(peer, message)

    process, changes = control.Process("host", 1), {"t": Change({"lr": 0.5})}
    commands = [control.Declare(TABLE, 1), control.Open("w", True), control.Begin(), control.Set(changes)]
    commands += [control.Commit(2, 1.0, ["t"], changes), control.Barrier(changes), control.Leave(changes, False)]
    commands += [control.Run(3), control.Abandon(3), control.GetStats(), control.GetStatus()]
    start = [(0, control.JoinServer(process, None, control.ServerAddress("a:1", "b"))), (1, control.Follow(1))]
    start += [(2, control.JoinWorker(process, None)), (3, control.JoinWorker(process, 1)), (4, control.Heartbeat(2))]
    start += [(5, control.Call(2, commands[0]))]
    end = [(2, control.Recorded(4, Recorder("worker 0").drain())), (1, control.Done(2, None, [])), (3, None)]
    calls = [[(5, control.Call(2, first)), (6, control.Call(3, second))] for first in commands for second in commands]
    return fuzz, [msgspec.msgpack.encode(start + each + end) for each in calls]


def manifests(folder):
    path = shutil.copytree(SAVED, folder / "model")

    def fuzz(data):
        try:
            body = msgspec.json.encode(msgspec.msgpack.decode(data))  # far more mutations stay valid in this form
        except (ValueError, TypeError, RecursionError):
            text = data
        else:
            checksum = manifest._checksum(msgspec.Raw(body)).encode()
            text = b'{"format": "paramhub", "version": 1, "xxh3": "%s", "model": %s}' % (checksum, body)
        (path / "manifest.json").write_bytes(text)
        with contextlib.suppress(ph.CheckpointError):
            for parameter in ph.load(path).values():
                parameter.pull([7, -1]) if isinstance(parameter, ph.Table) else parameter.pull()

    text = (SAVED / "manifest.json").read_bytes()
    return fuzz, [text, msgspec.msgpack.encode(json.loads(text)["model"])]


def main():
    targets = {"requests": requests, "coordinator": coordinator, "manifest": manifests}
    if len(sys.argv) < 2 or sys.argv[1] not in targets:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        fuzz, seeds = targets[sys.argv[1]](Path(name))
        (corpus := Path(name, "corpus")).mkdir()
        for number, seed in enumerate(seeds):
            (corpus / str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={tempfile.gettempdir()}/", *sys.argv[2:]], fuzz)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
