"""What the layers need to know of a micro-batch's tokens, on the device."""

from dataclasses import dataclass

from torch import Tensor

from rlmega.batch.forest import forest
from rlmega.batch.pack import Pack
from rlmega.kernels.attention import Runs, Turn, arrange_runs
from rlmega.kernels.segments import Depths
from rlmega.kernels.upload import upload
from rlmega.megatron.mesh import Mesh
from rlmega.megatron.rope import Angles, Rotary
from rlmega.models.blocks import DeltaNet
from rlmega.models.families import Family


@dataclass
class Recurrence:
    """See batch/forest.py."""

    order: Tensor
    depths: Depths
    sources: Tensor
    kept: Tensor
    own: Tensor


@dataclass
class Routes:
    """See batch/routes.py."""

    experts: Tensor
    given: Tensor


@dataclass
class TokenLayout:
    """Travels to every layer in the place of Megatron's PackedSeqParams, which cannot describe a shared prompt."""

    runs: Runs | list[Turn]
    angles: dict[str, Angles]  # by the name of a RoPE table
    recurrence: Recurrence | None  # for delta nets
    routes: Routes | None


class Layouts:
    def __init__(self, family: Family, mesh: Mesh) -> None:
        self._mesh = mesh
        self._rotaries = {name: Rotary(family, name, mesh.device) for name in family.rope_tables}
        self._delta_net = next((block for block in family.kinds if isinstance(block, DeltaNet)), None)

    def of(self, item: Pack, routes: Routes | None) -> TokenLayout:
        device = self._mesh.device
        positions = upload(item.positions, device)
        return TokenLayout(
            arrange_runs(device, item.query_lengths, item.keys, len(item.ids) * self._mesh.parallel.cp),
            {name: rotary(positions) for name, rotary in self._rotaries.items()},
            self._recurrence(item, self._delta_net) if self._delta_net else None,
            routes,
        )

    def _recurrence(self, item: Pack, block: DeltaNet) -> Recurrence:
        mesh = self._mesh
        found = forest(item, block.kernel - 1, mesh.parallel.cp, mesh.cp_rank)
        depths = Depths.on(mesh.device, found.lengths, found.parents)
        indices = {name: getattr(found, name) for name in ("order", "sources", "kept", "own")}
        return Recurrence(depths=depths, **{name: upload(each, mesh.device) for name, each in indices.items()})
