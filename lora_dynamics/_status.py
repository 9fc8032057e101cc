"""How a run ended."""

import enum

GROWTH_LIMIT = 1e10
"""A state that grows to this many times its start, or 1, has diverged."""


class Status(enum.IntEnum):
    """The values of a result's `status`. Unless it is `OK`, the result is NaN."""

    OK = 0
    DIVERGED = 1
    TOO_MANY_STEPS = 2
    INVALID = 3

    @property
    def message(self) -> str:
        """What happened, and what to do about it."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "The run succeeded.",
    Status.DIVERGED: (
        "The run diverged: the weights grew without bound. The usual cause is a "
        "learning rate that is too large; lower eta_J, eta_h, eta_A, eta_D or beta."
    ),
    Status.TOO_MANY_STEPS: (
        "The solve failed: a stage needed more than max_steps steps. Large learning "
        "rates or a large beta make the equations stiff or make them diverge, so lower "
        "them; for a long stage or a tight rtol, raise max_steps."
    ),
    Status.INVALID: (
        "The run failed on invalid input: a traced parameter, start or time was NaN or "
        "out of range, or a number was so large that its square overflows. Pass traced "
        "values as plain numbers to learn which is out of range."
    ),
}
