"""The requests of a workload, as arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Requests:
    """In order of arrival. Every length is at least 1."""

    input_lens: NDArray[np.int64]
    output_lens: NDArray[np.int64]
    arrivals_s: NDArray[np.float64] | None = None
    """From the first; None where a trace has no times."""
    blocks: list[list[int]] | None = None
    """Each prompt's hashes. Equal leading ones share a prefix."""
    block_tokens: int = 0
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.input_lens)
