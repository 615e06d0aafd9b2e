"""Quantities as people read them."""


def duration(seconds: float) -> str:
    """Three digits and a unit, as in "1.25 ms"."""
    if seconds == 0:
        return "0 s"
    for unit, length, limit in (("ns", 1e-9, 999.5), ("µs", 1e-6, 999.5), ("ms", 1e-3, 999.5), ("s", 1, 599.5)):
        if seconds / length < limit:
            return f"{seconds / length:.3g} {unit}"
    if seconds < 7200:
        return f"{seconds / 60:.3g} min"
    return f"{seconds / 3600:.3g} h" if seconds < 100 * 3600 else f"{seconds / 3600:,.0f} h"


def size(nbytes: float) -> str:
    """Three digits and a decimal unit, as in "12.5 MB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} PB"


def percent(part: float, whole: float = 1.0) -> str:
    """A share in whole percent. It is 0 % if `whole` is 0."""
    share = part / whole if whole else 0.0
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def hit_rate(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f} %"
