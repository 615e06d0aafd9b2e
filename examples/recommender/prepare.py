"""Cuts a file of ratings into daily Parquet files, as a product's logs would arrive.

    python prepare.py ratings.csv.gz days

The file is like MovieLens's: a header, and then a user's number, an item's number, a rating and a time. Each day gets
as many ratings, in the order of time. Every tenth is held out, to choose the day's best epoch.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

HISTORY = 10  # the user's latest items that a row carries


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--days", type=int, default=4)
    args = parser.parse_args()

    columns = np.loadtxt(args.ratings, np.int64, delimiter=",", skiprows=1, usecols=(0, 1, 3))
    # Ties in time are shuffled, or else the order of the items' numbers would give the next one away.
    users, items, _ = columns[np.lexsort((np.random.default_rng(0).random(len(columns)), columns[:, 2]))].T
    seen, histories = defaultdict(list), []
    for user, item in zip(users.tolist(), items.tolist(), strict=True):
        histories.append(seen[user][-HISTORY:])
        seen[user].append(item)
    table = pa.table({"user": users, "history": pa.array(histories, pa.list_(pa.int64())), "item": items})
    for day, rows in enumerate(np.array_split(np.arange(len(table)), args.days), 1):
        (folder := args.out / f"day-{day}").mkdir(parents=True, exist_ok=True)
        # A row group goes to one worker, so a day needs many more groups than there are workers.
        pq.write_table(table.take(rows[rows % 10 > 0]), folder / "train.parquet", row_group_size=1024)
        pq.write_table(table.take(rows[rows % 10 == 0]), folder / "test.parquet")


if __name__ == "__main__":
    main()
