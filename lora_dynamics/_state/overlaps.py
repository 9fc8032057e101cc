"""The named blocks of the Gram matrix, shared by states and results."""

from math import sqrt
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float


def adapter_scale(beta: Any, rank: int) -> Any:
    """γ = β/√rank."""
    return beta / sqrt(max(rank, 1))


class Overlaps(eqx.Module):
    """A network and its teachers, as far as their errors can tell.

    `gram` is WWᵀ/N for the stacked rows W = [J; A; B_A; B_B; …]. The student computes
    with the rows J + γDA, and `plastic` is 1 for each row of J that may train.
    """

    gram: Float[Array, "*batch n n"]
    D: Float[Array, "*batch K rank"]
    h: Float[Array, "*batch task K"]
    v: Float[Array, "*batch task M"]
    beta: Float[Array, "*batch"]
    plastic: Float[Array, "*batch K"]

    @property
    def K(self) -> int:
        return self.h.shape[-1]

    @property
    def M(self) -> int:
        return self.v.shape[-1]

    @property
    def tasks(self) -> int:
        return self.v.shape[-2]

    @property
    def rank(self) -> int:
        return self.gram.shape[-1] - self.K - self.tasks * self.M

    @property
    def gamma(self) -> Array:
        """The adapter's scale, β/√rank."""
        return adapter_scale(self.beta, self.rank)

    @property
    def student(self) -> Float[Array, "*batch K n"]:
        """[I, γD, 0]: the student's rows J + γDA as combinations of the rows of W."""
        scaled = self.gamma[..., None, None] * self.D
        others = self.gram.shape[-1] - self.K - self.rank
        padding = [(0, 0)] * (scaled.ndim - 1) + [(self.K, others)]
        padded = jnp.pad(scaled, padding)
        identity = jnp.eye(self.K, padded.shape[-1])
        return padded + jnp.broadcast_to(identity, padded.shape)

    @property
    def Q(self) -> Float[Array, "*batch K K"]:
        """J with J."""
        return self.gram[..., self._J, self._J]

    @property
    def R(self) -> Float[Array, "*batch K M"]:
        """J with teacher A."""
        return self.gram[..., self._J, self._B(0)]

    @property
    def U(self) -> Float[Array, "*batch K M"]:
        """J with teacher B."""
        return self.gram[..., self._J, self._B(1)]

    @property
    def T(self) -> Float[Array, "*batch M M"]:
        """Teacher A with itself."""
        return self.gram[..., self._B(0), self._B(0)]

    @property
    def S(self) -> Float[Array, "*batch M M"]:
        """Teacher B with itself."""
        return self.gram[..., self._B(1), self._B(1)]

    @property
    def V(self) -> Float[Array, "*batch M M"]:
        """Teacher A with teacher B."""
        return self.gram[..., self._B(0), self._B(1)]

    @property
    def Phi(self) -> Float[Array, "*batch rank rank"]:
        """A with A."""
        return self.gram[..., self._A, self._A]

    @property
    def Xi(self) -> Float[Array, "*batch K rank"]:
        """J with A."""
        return self.gram[..., self._J, self._A]

    @property
    def Gamma(self) -> Float[Array, "*batch M rank"]:
        """Teacher B with A."""
        return self.gram[..., self._B(1), self._A]

    @property
    def Lambda(self) -> Float[Array, "*batch M rank"]:
        """Teacher A with A."""
        return self.gram[..., self._B(0), self._A]

    @property
    def Q_adapted(self) -> Float[Array, "*batch K K"]:
        """J + γDA with itself."""
        return self.student @ self.gram @ self.student.mT

    @property
    def R_adapted(self) -> Float[Array, "*batch K M"]:
        """J + γDA with teacher A."""
        return self.student @ self.gram[..., self._B(0)]

    @property
    def U_adapted(self) -> Float[Array, "*batch K M"]:
        """J + γDA with teacher B."""
        return self.student @ self.gram[..., self._B(1)]

    @property
    def _J(self) -> slice:
        return slice(self.K)

    @property
    def _A(self) -> slice:
        return slice(self.K, self.K + self.rank)

    def _B(self, task: int) -> slice:
        first = self.K + self.rank + task * self.M
        return slice(first, first + self.M)
