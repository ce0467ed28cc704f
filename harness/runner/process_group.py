"""The processes that share a run under torchrun. Without torchrun, the group has one process."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

lazy from torch import distributed

# One rank may wait while another fits or trains. torchrun terminates all ranks if one fails.
BARRIER_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's `rank` among `size` processes."""

    rank: int = 0
    size: int = 1

    @classmethod
    def from_environment(cls) -> ProcessGroup:
        """Return the group that torchrun's environment variables describe."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    @property
    def is_leader(self) -> bool:
        """Return whether this is rank 0, which starts the attempt, fits and seals."""
        return self.rank == 0

    def wait_at_barrier(self) -> None:
        """Wait for all ranks. They communicate only through the record."""
        if self.size > 1:
            if not distributed.is_initialized():
                distributed.init_process_group("gloo", timeout=BARRIER_TIMEOUT)
            distributed.barrier()

    def select_shard[T](self, work: Sequence[T]) -> Sequence[T]:
        """Return this rank's contiguous slice of `work`."""
        return work[len(work) * self.rank // self.size : len(work) * (self.rank + 1) // self.size]
