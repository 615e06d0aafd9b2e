"""A small character transformer, trained with DiLoCo: the workers talk only once in `--local-steps` steps.

    python examples/diloco.py tinyshakespeare.txt
    python examples/diloco.py tinyshakespeare.txt --bits 2           # and send 2 bits a value
    python examples/diloco.py tinyshakespeare.txt --local-steps 0    # sync every step, to compare

Any text file will do, gzipped too. Its last tenth is held out.
"""

import argparse
import gzip
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import paramhub as ph
from paramhub.torch import DistributedOptimizer, load

CONTEXT, WIDTH, BATCH = 32, 64, 16


class CharTransformer(nn.Module):
    def __init__(self, alphabet):
        super().__init__()
        self.characters = nn.Embedding(alphabet, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT), persistent=False)

    def forward(self, windows):
        """The mean loss, in nats, of predicting each character of the windows from those before it."""
        hidden = self.characters(windows[:, :-1]) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())


def read(path):
    """The size of the alphabet, the training text and the held-out text."""
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    alphabet, text = np.unique(np.frombuffer(content, np.uint8), return_inverse=True)
    return len(alphabet), *torch.from_numpy(text).tensor_split([len(text) * 9 // 10])


def train(worker, args):
    torch.manual_seed(worker.rank)
    alphabet, text, _ = read(args.text)
    windows = text.chunk(worker.size)[worker.rank].unfold(0, CONTEXT + 1, 1)
    model = CharTransformer(alphabet)
    outer = ph.rules.SGD(lr=args.outer_lr, momentum=args.outer_momentum, nesterov=args.outer_momentum > 0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)
    steps, bits = args.local_steps, args.bits
    if steps:
        streaming = {"fragments": args.fragments, "overlap": args.overlap}
        optimizer = DistributedOptimizer(
            optimizer, model, worker, local_steps=steps, outer=outer, bits=bits, **streaming
        )
    else:
        optimizer = DistributedOptimizer(optimizer, model, worker, bits=bits)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=args.steps)
    for _ in range(args.steps):
        optimizer.zero_grad()
        loss = model(windows[torch.randint(len(windows), (BATCH,))])
        loss.backward()
        worker.log(loss=loss)
        optimizer.step()
        schedule.step()
    optimizer.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--local-steps", type=int, default=25)
    parser.add_argument("--fragments", type=int, default=1, help="stream the model in this many parts")
    parser.add_argument("--overlap", type=int, default=0, help="the local steps during which a round travels")
    parser.add_argument("--outer-lr", type=float, default=1.0)
    parser.add_argument("--outer-momentum", type=float, default=0.5, help="short runs want less than the usual 0.9")
    parser.add_argument("--bits", type=int, default=32, help="the number of bits sent for each value")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    alphabet, _, held_out = read(args.text)
    model = CharTransformer(alphabet)
    with ph.Cluster(workers=args.workers) as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.run(train, args, progress=True)
        cluster.save(folder)
        load(model, folder)
        counters = cluster.stats().counters
    windows = held_out.unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        loss = sum(model(batch).item() * len(batch) for batch in windows.split(256)) / len(windows)
    print(f"held-out loss {loss:.4f} nats a character")
    print(f"moved {(counters['bytes_pushed'] + counters['bytes_pulled']) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
