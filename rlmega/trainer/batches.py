"""Takes samples from the ranks that made them to the replicas that will run them."""

from collections.abc import Iterable, Sequence

from rlmega.batch.balance import Update
from rlmega.batch.batch import Batch
from rlmega.batch.sample import Sample
from rlmega.megatron.mesh import Mesh


def deal(samples: Iterable[Sample], plan: Sequence[Update], mesh: Mesh) -> Batch:
    """`samples` are this rank's, and `plan` is the same on every rank."""
    home = {group: replica for update in plan for replica, groups in enumerate(update.groups) for group in groups}
    parcels: list[list[Sample]] = [[] for _ in range(mesh.replicas)]
    for sample in samples:
        if sample.group in home:
            parcels[home[sample.group]].append(sample)
    received = mesh.world.all_to_all([parcels[replica] for replica in mesh.replica_of_rank])
    return Batch((sample for parcel in received for sample in parcel), plan, mesh.replica)
