"""Where, inside one action, compute stands still for communication."""

import numpy as np
import pandas as pd

from moesim.sim.streams import COMPUTE

SHORTEST_S = 1e-9


def exposed_spans(tasks: pd.DataFrame) -> pd.DataFrame:
    """From `Result.tasks`: the start and duration of each stretch in which only other streams are busy."""
    starts, ends = tasks["start_s"].to_numpy(), (tasks["start_s"] + tasks["duration_s"]).to_numpy()
    edges = np.unique([starts, ends])

    def busy(chosen: np.ndarray) -> np.ndarray:
        begun, ended = (np.searchsorted(np.sort(times[chosen]), edges[:-1], "right") for times in (starts, ends))
        return begun > ended

    computes = (tasks["stream"] == COMPUTE).to_numpy()
    exposed = busy(~computes) & ~busy(computes) & (np.diff(edges) > SHORTEST_S)
    return pd.DataFrame({"start_s": edges[:-1][exposed], "duration_s": np.diff(edges)[exposed]})
