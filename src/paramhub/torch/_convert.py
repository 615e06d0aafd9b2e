"""`convert`: the embeddings of an existing model become tables."""

import sys
from typing import Any, TypeVar

from torch import nn

from paramhub._core import limits
from paramhub._core.rule import Rule
from paramhub.init import Normal
from paramhub.torch._embedding import Embedding, EmbeddingBag, TableModule, make_table
from paramhub.torch._parameter import TableParameter

_Model = TypeVar("_Model", bound=nn.Module)
_KEPT = {"padding_id", "mode", "include_last_offset"}


def convert(model: _Model, rule: Rule | None = None, *, min_rows: int = 0, **options: Any) -> _Model:
    """Turns each `nn.Embedding` and `nn.EmbeddingBag` of a model into a table, in place.

    Weights, modes, padding, hooks and ties are kept, so the model computes what it did. A table also takes ids past the
    old vocabulary. TorchRec's `EmbeddingBagCollection` and `EmbeddingCollection` take and return what they did, and
    read all their tables with one request. A subclass with a `forward` of its own is left alone.

    Args:
        model: Any module. Embeddings on the meta device become tables that start with no rows.
        rule: An optimiser for the tables. Without one, the parameter group that holds a table trains it.
        min_rows: Embeddings with fewer rows stay as they are.
        **options: Those of `Embedding` that concern the table. `init` is for new ids, and defaults to the distribution
            of the embedding's own first rows.

    Returns:
        The model.

    Raises:
        ValueError: An embedding has `max_norm` or `scale_grad_by_freq`. The model is then unchanged.

    Examples:
        >>> converted = convert(torch.nn.Sequential(torch.nn.Embedding(100, 8)))
        >>> isinstance(converted[0], Embedding)
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r:.80}")
    if kept := options.keys() & _KEPT:
        raise TypeError(f"convert keeps each module's {min(kept)}, so it takes no such option")
    min_rows = limits.whole("min_rows", min_rows)
    found = {
        module: name
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and is_convertible(module)
        if module.num_embeddings >= min_rows
    }
    for module, name in found.items():
        for option in ("max_norm", "scale_grad_by_freq"):
            if getattr(module, option):
                raise ValueError(
                    f"{name or 'the embedding'!r} has {option}, which a table cannot do. Normalise its output instead, "
                    "or leave it alone with min_rows"
                )
    inits: dict[nn.Module, Any] = {}
    if "torchrec" in sys.modules:  # Otherwise the model cannot have its collections.
        from paramhub.torch import _torchrec

        inits = _torchrec.inits_of(model)
    init = options.pop("init", None)
    templates = {
        module: Embedding(module.embedding_dim, rule, init or inits.get(module, Normal(std=1.0)), **options)
        for module in found
    }
    for module, template in templates.items():
        _convert(module, template)
    if "torchrec" in sys.modules:
        _torchrec.join_look_ups(model)
    return model


def is_convertible(module: nn.Embedding | nn.EmbeddingBag) -> bool:
    """Whether it computes what torch's class does, from a weight that is a parameter."""
    plain = type(module).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward)
    return plain and isinstance(module._parameters.get("weight"), nn.Parameter)


def _convert(module: nn.Embedding | nn.EmbeddingBag, template: TableModule) -> None:
    """Changes the module's class, so that its hooks, its attributes and every reference to it stay."""
    if not isinstance(module.weight, TableParameter):  # A tied one may be a table already.
        make_table(module.weight, template.weight.rows.declaration)  # type: ignore[arg-type]
    vars(module).update(dim=template.dim, padding_id=module.padding_idx, missing=template.missing)
    module.__class__ = Embedding if isinstance(module, nn.Embedding) else EmbeddingBag  # type: ignore[assignment]
