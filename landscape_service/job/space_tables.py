"""The keys of each kind of `[space]`. Its builder is in the file of that name under `spaces/`.

They stand apart so that a job file is checked, and Ray started, before torch has loaded.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from landscape_service.job.fields import Address, Addresses, Seed, Strings, Table

MOST_FINE_TUNES = 32


class SpaceKeys(Table):
    """The base of every kind's table. A key named `path` or `paths` counts as an input file."""

    has_landmarks: ClassVar[bool] = False
    """Whether it is made of checkpoints. Its grid then needs no bounds, and BatchNorm statistics
    are recomputed by default.
    """
    may_move_statistics: ClassVar[bool] = False
    """Whether BatchNorm statistics can be interpolated even without landmarks."""
    finds_ranges: ClassVar[bool] = False
    """Whether an axis with no limits gets a range that is found by trial."""

    def require_fit(self, axes: int, vary: list[str] | None) -> None:
        """Raises a `ValueError` if these keys do not suit the grid, or `model.vary`."""

    def has_distances(self, axes: int) -> bool:
        """Whether the landmarks' coordinates depend on the weights."""
        return False


class RandomSpace(SpaceKeys):
    """Steps along Gaussian directions. This is the default space."""

    kind: Literal["random"] = "random"
    seed: Seed = 0
    """The same seed gives the same directions on any machine."""
    normalize: Literal["filter", "layer", "unit", "none"] = "filter"
    """Scale each filter or each tensor to the norm of its weights, or each tensor to norm 1. With
    `none`, a step of 1 is noise of standard deviation 1 on every weight.
    """
    biases: bool = False
    """Under `filter` and `layer`, also move tensors of 0 or 1 dimensions."""

    finds_ranges: ClassVar[bool] = True


class FileSpace(SpaceKeys):
    """Steps along directions that you made."""

    kind: Literal["file"]
    paths: Addresses
    """For each axis, a dict of tensors by parameter name. Or one `.h5` of Li et al.'s tool."""

    may_move_statistics: ClassVar[bool] = True


class ParameterSpace(SpaceKeys):
    """The values of single weights."""

    kind: Literal["parameters"]
    names: Strings
    """One for each axis, such as `["centers[0]", "linear.weight[0,1]"]`."""

    def require_fit(self, axes: int, vary: list[str] | None) -> None:
        if len(self.names) != axes:
            raise ValueError(f"space.names needs one name for each of the grid's {axes} axes")
        if vary is not None:
            raise ValueError("space.names already says what moves. Remove model.vary")


class CheckpointSpace(SpaceKeys):
    """The line through two checkpoints (x = 0 to 1), or the plane through three."""

    kind: Literal["checkpoints"]
    paths: Annotated[Addresses, Field(min_length=2, max_length=3)]
    """Two or three checkpoints."""
    align: bool = False
    """Permute the units of each later checkpoint to match the first."""

    has_landmarks: ClassVar[bool] = True

    def require_fit(self, axes: int, vary: list[str] | None) -> None:
        if len(self.paths) != axes + 1:
            raise ValueError("two checkpoints need a grid with x alone, and three need x and y")

    def has_distances(self, axes: int) -> bool:
        return axes == 2


class MergeSpace(SpaceKeys):
    """The model plus x times the change of one fine-tune, plus y times that of another.

    With three or more, the plane passes through their best mix, which is searched for first.
    """

    kind: Literal["merge"]
    paths: Annotated[Addresses, Field(min_length=1, max_length=MOST_FINE_TUNES)]
    """Up to 32 fine-tunes or peft adapters. If a plane has only one, its y axis is a random
    direction that is as long as that fine-tune's change in each tensor.
    """
    seed: Seed = 0
    """For that random direction."""

    has_landmarks: ClassVar[bool] = True

    def require_fit(self, axes: int, vary: list[str] | None) -> None:
        if self.seed and len(self.paths) >= axes:
            raise ValueError("each axis has its fine-tune, so nothing is random. Remove space.seed")


class PcaSpace(SpaceKeys):
    """The principal axes of a trajectory, around its last checkpoint."""

    kind: Literal["pca"]
    paths: Addresses
    """Checkpoints in order, or a glob, whose matches are put in natural order."""

    has_landmarks: ClassVar[bool] = True

    def has_distances(self, axes: int) -> bool:
        return True


class HessianSpace(SpaceKeys):
    """Unit eigenvectors of the loss's Hessian, the largest eigenvalue's on x."""

    kind: Literal["hessian"]
    which: Literal["largest", "extremes"] = "largest"
    """y has the second largest eigenvalue, or the most negative."""
    split: str | None = None
    """Whose loss. By default `train`, or else the first split."""
    seed: Seed = 0
    """For the starting vectors."""
    restarts: Annotated[int, Field(ge=1)] = 50
    """The search gives up after 20 x `restarts` Hessian-vector products."""

    finds_ranges: ClassVar[bool] = True


class CurveSpace(SpaceKeys):
    """With x alone, along a curve. With x and y, the plane through its ends and its one bend."""

    kind: Literal["curve"]
    path: Address
    """What `train` wrote."""

    has_landmarks: ClassVar[bool] = True

    def has_distances(self, axes: int) -> bool:
        return axes == 2


SpaceTable = (
    RandomSpace
    | FileSpace
    | ParameterSpace
    | CheckpointSpace
    | MergeSpace
    | PcaSpace
    | HessianSpace
    | CurveSpace
)
