"""One rank's part of a tree.

The layer's rows are listed depth-first and cut into equal runs, so a rank holds whole subtrees except
along the cuts. The nodes above a run's first are its *spine*; all spines together are the *crown*.
"""

import numpy as np
import torch
from torch import Tensor

from hrnfast.head.layout import Columns, Layout, cut, inverse
from hrnfast.head.sharded.wire import Wire
from hrnfast.taxonomy.forest import checked_depths
from hrnfast.taxonomy.plan import Plan


class Shard:
    """The *local tree* is the spine followed by the run, numbered in that order, and `plan` is its plan."""

    def __init__(self, layout: Layout, kind: str, wire: Wire) -> None:
        self.wire, enter, size = wire, layout.enter, layout.plan.size
        at = inverse(enter)  # the node at each position
        self.order = at[at < layout.plan.width] if kind == "flat" else at  # the node of each row, on any rank
        runs = self.order.chunk(wire.world)
        if len(runs) < wire.world:
            raise ValueError(
                f"{len(self.order)} rows are too few to give each of {wire.world} ranks an equal run"
            )
        self.rows = runs[wire.rank]
        cuts = [0, *(int(enter[run[0]]) for run in runs[1:]), size]
        self.lengths = np.diff(cuts).tolist()  # of every rank's run
        self.start, self.stop = cuts[wire.rank : wire.rank + 2]
        above = layout.paths(layout.parents[at[cuts[:-1]]])
        spines = [enter[nodes[nodes >= 0]] for nodes in above]  # as positions, from the top
        spine = spines[wire.rank]

        # Who sends which of its weight rows for the others' spines.
        lent = [other[(other >= self.start) & (other < self.stop)] - self.start for other in spines]
        self.lent, self.lent_counts = torch.cat(lent), [len(rows) for rows in lent]
        self.borrowed_counts = torch.searchsorted(spine, spine.new_tensor(cuts)).diff().tolist()

        self.height = len(spine)
        positions = torch.cat([spine, torch.arange(self.start, self.stop, device=enter.device)])
        self.nodes = at[positions]
        local = torch.arange(len(positions), device=enter.device)
        parents = layout.parents[self.nodes]
        parents = torch.searchsorted(positions, enter[parents]).masked_fill(parents < 0, -1)
        leave = torch.searchsorted(positions, layout.leave[self.nodes])
        leaves, unranked = local[leave - local == 1].cpu().numpy(), np.full(len(local), -1)
        forest = parents.cpu().numpy()
        self.plan = Plan(forest, checked_depths(forest, str), leaves, unranked, ()).to(enter.device)
        self.row_nodes = self.local(enter[self.rows])

        # Position N stands for the root above the top level, and comes last in the local tree too.
        root = spine.new_tensor([size])
        crown, positions = torch.cat([*spines, root]).unique(), torch.cat([positions, root])
        self.crown_size, self.shared = len(crown), torch.isin(positions, crown).nonzero()[:, 0]
        self.slots = torch.searchsorted(crown, positions[self.shared])

        if kind == "hrn":
            keys = positions[:-1].masked_fill(local < self.height, -1)
            tiles = cut(local, parents, leave, layout.plan.depth)
            self.columns = Columns(local, keys, self.rows, tiles, self.plan, self.height)
        else:
            keys, order = layout.keys(kind, self.rows).sort()
            self.columns = Columns(order, keys, self.rows, crown=torch.cat([at[crown[:-1]], root]))

    def local(self, positions: Tensor) -> Tensor:
        """The local ids of depth-first positions in the run, and -1 for others."""
        own = (positions >= self.start) & (positions < self.stop)
        return (positions - self.start + self.height).where(own, -1)

    def spine_rows(self, rows: Tensor) -> Tensor:
        """The spine's rows of a parameter, of which `rows` is this rank's run."""
        return self.wire.exchange(rows[self.lent], self.lent_counts, self.borrowed_counts)

    def merge_crown(self, values: Tensor, log: bool = False) -> Tensor:
        """Completes, in place, sums [B, local nodes and maybe the root] to which several ranks contribute."""
        count = len(self.shared) - (values.shape[1] == self.plan.size)
        shared, slots = self.shared[:count], self.slots[:count]
        table = values.new_full((len(values), self.crown_size), -torch.inf if log else 0)
        table[:, slots] = values[:, shared]
        parts = self.wire.stack(table)[..., slots]
        values[:, shared] = parts.logsumexp(0) if log else parts.sum(0)
        return values
