"""A worker's declaration of a parameter: it creates it, or checks it against the one that exists."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import structs

from paramhub._client.editor import Staging
from paramhub._client.router import Router
from paramhub._client.session import Session
from paramhub._core.declaration import declared_change
from paramhub._core.rule import Rule
from paramhub._core.spec import Spec, TableSpec, TensorSpec
from paramhub._protocol import control

_Spec = TypeVar("_Spec", TableSpec, TensorSpec)
_LIMITS = ("min_count", "max_rows", "expire_after", "decay")


def declare(
    session: Session,
    router: Router,
    kind: type[_Spec],
    name: str,
    rule: Rule | None,
    stated: dict[str, Any],
    creation: Callable[[_Spec | None], tuple[Spec, Staging]],
) -> _Spec:
    """Creates or opens a parameter, and returns its spec.

    Args:
        stated: The options that the user gave.
        creation: Makes the new parameter. It gets the present one, if that was loaded without its state.
    """
    editor, stepper = session.editor, session.stepper
    with router.lock, stepper.timer.outside_compute():
        stepper.forget_dropped()
        if rule and not rule._kind.built_in:
            editor.publish(rule._kind)
        opened = router.open(control.Open(name, not (rule or stated), rule._spec.settings if rule else None))
        if not opened.spec or (rule and not opened.spec.rule.code):
            fixed = {option: stated[option] for option in ("dim", "shape", "placement") if option in stated}
            spec, staging = creation(_matching(opened.spec, kind, None, fixed, False) if opened.spec else None)
            opened = editor.create(spec, staging)
        restarted, pending = router.member.joined.resumed, name in stepper.changes
        bits = stated.pop("bits", None)
        existing = _matching(opened.spec, kind, rule, stated, restarted)
        if bits and bits != existing.bits:
            editor.set_options(name, {"bits": bits})
            existing = structs.replace(existing, bits=bits)
        if not pending:
            stepper.specs[name] = existing
        if not rule:
            return existing
        change = declared_change(existing.rule, rule._spec, opened.standing, restarted=restarted, pending=pending)
        if change and change.code:
            editor.redefine(name, change)
            stepper.specs[name] = existing = structs.replace(existing, rule=existing.rule.changed(change))
        elif change:
            stepper.configure(name, lambda _: change)
        if restarted and existing.rule.settings != rule._spec.settings:
            _warn_of_restart(name, str(existing.rule), str(rule))
        return existing


def _matching(
    existing: Spec | None, kind: type[_Spec], rule: Rule | None, stated: dict[str, Any], restarted: bool
) -> _Spec:
    assert existing
    if not isinstance(existing, kind):
        raise ValueError(f"{existing.name!r} is {existing}, not a {'table' if kind is TableSpec else 'tensor'}")
    if rule and rule._spec.name != existing.rule.name:
        raise ValueError(
            f"{existing.name!r} has the rule {existing.rule}, but is declared here with {rule}; "
            "to change the optimiser, load the model with state=False"
        )
    for option, value in stated.items():
        if (has := getattr(existing, option)) == value:
            continue
        if option in _LIMITS and restarted:  # The job may have called `set_limits` since its set-up code first ran.
            _warn_of_restart(existing.name, f"{option}={has!r}", f"{option}={value!r}")
            continue
        if option == "secure_range" and has is None:
            raise ValueError(
                f"{existing.name!r} is not secure, but is declared here with secure=True; to go on securely from its "
                "values, load the model with state=False"
            )
        cure = "; change it with set_limits" if option in _LIMITS else ""
        raise ValueError(f"{existing.name!r} has {option}={has!r}, but is declared here with {option}={value!r}{cure}")
    return existing


def _warn_of_restart(name: str, kept: str, declared: str) -> None:
    text = f"{name!r} keeps {kept}, not {declared}, as this worker was restarted or its job has resumed"
    warnings.warn(text, RuntimeWarning, stacklevel=4)
