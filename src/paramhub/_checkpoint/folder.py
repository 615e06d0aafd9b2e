"""What the coordinator and the driver do with saved models and folders of checkpoints."""

from paramhub._checkpoint.claim import Claim
from paramhub._checkpoint.layout import checkpoint_path, delta_path, saved_path
from paramhub._checkpoint.reading import Names, read
from paramhub._checkpoint.storage import absolute, is_url, shown
from paramhub._checkpoint.writing import abandon, begin, finish, prune

__all__ = [
    "Claim",
    "Names",
    "abandon",
    "absolute",
    "begin",
    "checkpoint_path",
    "delta_path",
    "finish",
    "is_url",
    "prune",
    "read",
    "saved_path",
    "shown",
]
