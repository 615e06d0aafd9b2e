"""The built-in update rules. Those that `torch.optim` has take its arguments and defaults, and do its arithmetic.

`t` counts a parameter's rounds, not a row's: a row that is first pushed in round 100 gets Adam's bias correction for
step 100, as in `torch.optim.SparseAdam`. Settings are float64, and are rounded to float32 where torch rounds them.
"""

import math

import numpy as np
from numpy import float32 as _f32
from numpy.typing import NDArray

from paramhub._core import limits
from paramhub._core.rule import Settings, Traits, rule_with

__all__ = [
    "FTRL",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Add",
    "RMSprop",
    "Replace",
    "RowwiseAdagrad",
    "SparseAdam",
]

_Floats = NDArray[np.float32]


def _check(settings: Settings) -> None:
    for name, value in settings.items():
        if name == "betas":
            if not all(0 <= beta < 1 for beta in value):
                raise ValueError(f"betas must be at least 0 and below 1, not {value}")
        elif name in ("nesterov", "maximize", "centered", "amsgrad"):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        else:
            limits.real(name, value, 0, 1 if name == "rho" else 1e38)
    if settings.get("nesterov") and (not settings["momentum"] or settings["dampening"]):
        raise ValueError("nesterov needs a momentum above 0 and no dampening")


@rule_with(Traits(slots=lambda settings: int(settings["momentum"] != 0), check=_check))
def SGD(
    w: _Floats,
    g: _Floats,
    slots: _Floats,
    t: int,
    lr: float = 1e-3,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    dampening: float = 0.0,
    maximize: bool = False,
) -> None:
    """`torch.optim.SGD`. With momentum, slot 0 is the momentum buffer; without, there is no slot.

    Args:
        lr: The learning rate.
        momentum: The momentum factor.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The L2 penalty. It reaches only the rows that a round pushes.
        dampening: The dampening of the momentum.
        maximize: Whether to climb the gradient instead of descending it.
    """
    sign, decay, step = _f32(-1 if maximize else 1), _f32(weight_decay), _f32(lr)
    if momentum == 0:
        for i in range(len(w)):
            w[i] -= step * (sign * g[i] + decay * w[i])
        return
    keep, take = _f32(momentum), _f32(1 if t == 1 else 1 - dampening)
    for i in range(len(w)):
        grad = sign * g[i] + decay * w[i]
        velocity = slots[0, i] = keep * slots[0, i] + take * grad
        w[i] -= step * (grad + keep * velocity if nesterov else velocity)


@rule_with(Traits(slots=1, check=_check))
def Adagrad(
    w: _Floats,
    g: _Floats,
    slots: _Floats,
    t: int,
    lr: float = 1e-2,
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
    maximize: bool = False,
) -> None:
    """`torch.optim.Adagrad`. Slot 0 is the sum of squared gradients, without `initial_accumulator_value`.

    Args:
        lr: The learning rate.
        lr_decay: The rate in round t is `lr / (1 + (t - 1) * lr_decay)`.
        weight_decay: The L2 penalty. It reaches only the rows that a round pushes.
        initial_accumulator_value: The value that the sum of squares starts from.
        eps: Added to the denominator, to keep it above zero.
        maximize: Whether to climb the gradient instead of descending it.
    """
    sign, decay, step = _f32(-1 if maximize else 1), _f32(weight_decay), _f32(lr / (1 + (t - 1) * lr_decay))
    for i in range(len(w)):
        grad = sign * g[i] + decay * w[i]
        squares = slots[0, i] = slots[0, i] + grad * grad
        w[i] -= step * grad / (np.sqrt(squares + _f32(initial_accumulator_value)) + _f32(eps))


def _sum_of_squares(w: _Floats, g: _Floats, decay: np.float32, width: int) -> np.float32:
    total = _f32(0)
    for i in range(width):
        total += (g[i] + decay * w[i]) ** 2
    return total


@rule_with(Traits(slots=1, slot_width=lambda _: 1, check=_check))
def RowwiseAdagrad(
    w: _Floats, g: _Floats, slots: _Floats, t: int, lr: float = 1e-2, eps: float = 1e-10, weight_decay: float = 0.0
) -> None:
    """Adagrad with one float of state a row: `s += mean(g²)`, then `w -= lr·g / (√s + eps)`.

    Args:
        lr: The learning rate.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: The L2 penalty. It reaches only the rows that a round pushes.
    """
    decay = _f32(weight_decay)
    slots[0, 0] += _sum_of_squares(w, g, decay, len(w)) / _f32(len(w))
    step = _f32(lr) / (np.sqrt(slots[0, 0]) + _f32(eps))
    for i in range(len(w)):
        w[i] -= step * (g[i] + decay * w[i])


@rule_with(Traits(slots=lambda settings: 3 if settings["centered"] else 2 if settings["momentum"] else 1, check=_check))
def RMSprop(
    w: _Floats,
    g: _Floats,
    slots: _Floats,
    t: int,
    lr: float = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    centered: bool = False,
    maximize: bool = False,
) -> None:
    """`torch.optim.RMSprop`. The slots are the mean square, the momentum buffer and the mean, as far as needed.

    Args:
        lr: The learning rate.
        alpha: The smoothing factor of the mean square.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: The L2 penalty. It reaches only the rows that a round pushes.
        momentum: The momentum factor.
        centered: Whether to divide by the gradient's variance instead of its mean square.
        maximize: Whether to climb the gradient instead of descending it.
    """
    sign, decay, keep, take = _f32(-1 if maximize else 1), _f32(weight_decay), _f32(alpha), _f32(1 - alpha)
    for i in range(len(w)):
        grad = sign * g[i] + decay * w[i]
        variance = slots[0, i] = keep * slots[0, i] + take * grad * grad
        if centered:
            mean = slots[2, i] = slots[2, i] + take * (grad - slots[2, i])
            variance = max(variance - mean * mean, _f32(0))  # rounding can make it negative
        change = grad / (np.sqrt(variance) + _f32(eps))
        if momentum > 0:
            change = slots[1, i] = _f32(momentum) * slots[1, i] + change
        w[i] -= _f32(lr) * change


@rule_with(Traits(slots=2, check=_check))
def Adadelta(
    w: _Floats,
    g: _Floats,
    slots: _Floats,
    t: int,
    lr: float = 1.0,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: float = 0.0,
    maximize: bool = False,
) -> None:
    """`torch.optim.Adadelta`. The slots are the mean squares of the gradients and of the changes.

    Args:
        lr: The learning rate.
        rho: The smoothing factor of both mean squares.
        eps: Added to both mean squares, to keep them above zero.
        weight_decay: The L2 penalty. It reaches only the rows that a round pushes.
        maximize: Whether to climb the gradient instead of descending it.
    """
    sign, decay, keep, take = _f32(-1 if maximize else 1), _f32(weight_decay), _f32(rho), _f32(1 - rho)
    for i in range(len(w)):
        grad = sign * g[i] + decay * w[i]
        squares = slots[0, i] = keep * slots[0, i] + take * grad * grad
        change = np.sqrt(slots[1, i] + _f32(eps)) / np.sqrt(squares + _f32(eps)) * grad
        slots[1, i] = keep * slots[1, i] + take * change * change
        w[i] -= _f32(lr) * change


def _adam(
    w: _Floats,
    g: _Floats,
    slots: _Floats,
    t: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
    shrink: float,
    amsgrad: bool,
    maximize: bool,
) -> None:
    sign, take_mean = _f32(-1 if maximize else 1), _f32(1 - betas[0])
    keep_square, take_square = _f32(betas[1]), _f32(1 - betas[1])
    step, correction = _f32(lr / (1 - betas[0] ** float(t))), _f32(math.sqrt(1 - betas[1] ** float(t)))
    for i in range(len(w)):
        grad = sign * g[i] + _f32(decay) * w[i]
        mean = slots[0, i] = slots[0, i] + take_mean * (grad - slots[0, i])
        square = slots[1, i] = keep_square * slots[1, i] + take_square * grad * grad
        if amsgrad:
            square = slots[2, i] = max(slots[2, i], square)
        w[i] = w[i] * _f32(shrink) - step * mean / (np.sqrt(square) / correction + _f32(eps))


_ADAM = Traits(slots=lambda settings: 3 if settings["amsgrad"] else 2, check=_check)


@rule_with(_ADAM)
def Adam(
    w: _Floats,
    g: _Floats,
    slots: _Floats,
    t: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
) -> None:
    """`torch.optim.Adam`. The slots are the two moments and, with `amsgrad`, the largest second moment.

    Args:
        lr: The learning rate.
        betas: The smoothing factors of the two slots.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: The L2 penalty. It reaches only the rows that a round pushes.
        amsgrad: Whether to use the largest second moment so far.
        maximize: Whether to climb the gradient instead of descending it.
    """
    _adam(w, g, slots, t, lr, betas, eps, weight_decay, 1.0, amsgrad, maximize)


@rule_with(_ADAM)
def AdamW(
    w: _Floats,
    g: _Floats,
    slots: _Floats,
    t: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
) -> None:
    """`torch.optim.AdamW`. The slots are those of `Adam`.

    Args:
        lr: The learning rate.
        betas: The smoothing factors of the two slots.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: The decoupled decay. It reaches only the rows that a round pushes.
        amsgrad: Whether to use the largest second moment so far.
        maximize: Whether to climb the gradient instead of descending it.
    """
    _adam(w, g, slots, t, lr, betas, eps, 0.0, 1 - lr * weight_decay, amsgrad, maximize)


@rule_with(Traits(slots=2, check=_check))
def SparseAdam(
    w: _Floats,
    g: _Floats,
    slots: _Floats,
    t: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    maximize: bool = False,
) -> None:
    """`torch.optim.SparseAdam`, which adds `eps` before the bias correction. The slots are the two moments.

    Args:
        lr: The learning rate.
        betas: The smoothing factors of the two slots.
        eps: Added to the denominator, to keep it above zero.
        maximize: Whether to climb the gradient instead of descending it.
    """
    sign, take_mean, take_square = _f32(-1 if maximize else 1), _f32(1 - betas[0]), _f32(1 - betas[1])
    step = _f32(lr * math.sqrt(1 - betas[1] ** float(t)) / (1 - betas[0] ** float(t)))
    for i in range(len(w)):
        grad = sign * g[i]
        mean = slots[0, i] = slots[0, i] + take_mean * (grad - slots[0, i])
        square = slots[1, i] = slots[1, i] + take_square * (grad * grad - slots[1, i])
        w[i] -= step * (mean / (np.sqrt(square) + _f32(eps)))


@rule_with(Traits(slots=2, check=_check))
def Adamax(
    w: _Floats,
    g: _Floats,
    slots: _Floats,
    t: int,
    lr: float = 2e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    maximize: bool = False,
) -> None:
    """`torch.optim.Adamax`. The slots are the mean gradient and the decaying maximum.

    Args:
        lr: The learning rate.
        betas: The smoothing factors of the two slots.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: The L2 penalty. It reaches only the rows that a round pushes.
        maximize: Whether to climb the gradient instead of descending it.
    """
    sign, decay, take = _f32(-1 if maximize else 1), _f32(weight_decay), _f32(1 - betas[0])
    step = _f32(lr / (1 - betas[0] ** float(t)))
    for i in range(len(w)):
        grad = sign * g[i] + decay * w[i]
        mean = slots[0, i] = slots[0, i] + take * (grad - slots[0, i])
        largest = slots[1, i] = max(_f32(betas[1]) * slots[1, i], abs(grad) + _f32(eps))
        w[i] -= step * mean / largest


def _check_ftrl(settings: Settings) -> None:
    _check(settings)
    if not settings["alpha"]:
        raise ValueError("alpha must be above 0")


@rule_with(Traits(slots=2, additive=False, check=_check_ftrl))
def FTRL(
    w: _Floats,
    g: _Floats,
    slots: _Floats,
    t: int,
    alpha: float = 0.1,
    beta: float = 1.0,
    l1: float = 0.0,
    l2: float = 0.0,
) -> None:
    """FTRL-Proximal (McMahan et al., 2013), whose `l1` makes weights exactly zero. The slots are its z and n.

    Args:
        alpha: The learning rate.
        beta: Added to the root of the summed squares, which slows the first updates.
        l1: The L1 penalty.
        l2: The L2 penalty.
    """
    for i in range(len(w)):
        before = np.sqrt(slots[1, i])
        slots[1, i] += g[i] * g[i]
        after = np.sqrt(slots[1, i])
        z = slots[0, i] = slots[0, i] + g[i] - (after - before) / _f32(alpha) * w[i]
        weight = (np.copysign(_f32(l1), z) - z) / (_f32(l2) + (_f32(beta) + after) / _f32(alpha))
        w[i] = weight if abs(z) > _f32(l1) else _f32(0)


@rule_with(Traits(reduce="sum"))
def Add(w: _Floats, g: _Floats, slots: _Floats, t: int) -> None:
    """`w += g`. Unless `reduce` says otherwise, the steps of a round are summed."""
    for i in range(len(w)):
        w[i] += g[i]


@rule_with(Traits(replaces=True, additive=False))
def Replace(w: _Floats, g: _Floats, slots: _Floats, t: int) -> None:
    """`w = g`, where `g` is the weighted mean of just the steps that pushed this row: model averaging."""
    for i in range(len(w)):
        w[i] = g[i]
