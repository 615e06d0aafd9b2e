"""PyTorch's usual training loop on the parameter server. Start with `DistributedOptimizer`."""

from paramhub._core.importing import without_garbage_collection

with without_garbage_collection():
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            'paramhub.torch needs PyTorch, the extra paramhub[torch]: run pip install ".[torch]" in your clone '
            "of paramhub, or pip install torch",
            name="torch",
        ) from None

    from paramhub.torch._collection import EmbeddingCollection
    from paramhub.torch._convert import convert
    from paramhub.torch._embedding import Embedding, EmbeddingBag
    from paramhub.torch._following import follow
    from paramhub.torch._freezing import freeze
    from paramhub.torch._loading import load
    from paramhub.torch._optimizer import DistributedOptimizer

__all__ = [
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "convert",
    "follow",
    "freeze",
    "load",
]
