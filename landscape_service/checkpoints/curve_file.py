"""The file in which `train` leaves a curve."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from landscape_service.checkpoints.state_dicts import match_state
from landscape_service.checkpoints.weight_files import read_weight_file
from landscape_service.core.curves import CurveKind
from landscape_service.core.errors import JobError

FILE = "curve.pt"


@dataclass(frozen=True)
class Curve:
    """A trained path between two checkpoints."""

    kind: CurveKind
    nodes: list[Mapping[str, Tensor]]
    """The first end, the bends, and the second end."""

    def contents(self) -> dict[str, object]:
        """The dict that the file holds."""
        return {"kind": self.kind, "nodes": self.nodes}


def read_curve(path: Path, model: nn.Module) -> Curve:
    """Reads a curve's file, or that in a folder, and names its tensors as the model does."""
    if path.is_dir() and not (path / FILE).exists():
        raise JobError(
            f"{path} holds no finished curve. Run `landscape train` on its job until it ends."
        )
    contents = read_weight_file(path / FILE if path.is_dir() else path)
    if not isinstance(contents, dict) or contents.keys() != {"kind", "nodes"}:
        raise JobError(f"{path} is not a curve. Name the output of `landscape train`.")
    required = dict(model.named_parameters())
    nodes: list[Mapping[str, Tensor]] = [
        match_state(node, model, str(path), required=required) for node in contents["nodes"]
    ]
    return Curve(contents["kind"], nodes)
