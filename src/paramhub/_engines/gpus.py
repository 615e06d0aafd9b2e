"""Which of this machine's GPUs a worker gets, where no scheduler assigns them."""

import os
from pathlib import Path


def for_worker(rank: int, workers: int) -> list[str] | None:
    """An equal share of the GPUs if PARAMHUB_SPLIT_GPUS=1, and otherwise None, which leaves all of them visible.

    It is not the default, as hiding GPUs would break a program that chooses its own with `cuda:{rank}`.
    """
    choice = os.environ.get("PARAMHUB_SPLIT_GPUS", "").strip()
    if choice in ("", "0"):
        return None
    if choice != "1":
        raise ValueError(f"PARAMHUB_SPLIT_GPUS must be 0 or 1, not {choice!r}")
    if not (gpus := _visible()):
        raise ValueError("PARAMHUB_SPLIT_GPUS=1, but no GPU is visible; list them in CUDA_VISIBLE_DEVICES, or unset it")
    share = max(len(gpus) // workers, 1)
    first = rank * share % len(gpus)
    return gpus[first : first + share]


def _visible() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        # CUDA numbers the devices from 0, whatever the numbers of their files are.
        return [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    names = [name.strip() for name in listed.split(",")] + ["-1"]
    return [name for name in names[: names.index("-1")] if name]  # CUDA ignores the rest of the list from -1 on.
