"""Signs that a trace is not what a trained router does to real tokens."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from moesim.routing.trace import Ids, Trace

SAMPLE_TOKENS = 2**14
# Shared prompt prefixes repeat too, but no single token of them reaches this share.
REPEATED_SHARE = 0.1
UNEVEN_TOTALS = 0.001
FEW_TOKENS = 30


def suspects(trace: Trace, load: NDArray[np.float64]) -> Iterator[str]:
    """`load` is [layers, experts], over each layer's mean."""
    totals = trace.counts.sum((0, 2))
    if np.ptp(totals) > UNEVEN_TOTALS * totals.max():
        yield (
            f"Layers hold from {totals.min():,.0f} to {totals.max():,.0f} routed tokens. Unless some were dropped "
            "or padded, the file is incomplete."
        )
    if (mean_tokens := totals.mean() / trace.experts) < FEW_TOKENS and (trace.counts == trace.counts.round()).all():
        yield f"An expert has only {mean_tokens:.1f} tokens on average, so chance alone inflates the skew. Record more."
    # Experts are interchangeable, so the loads of different layers should not rise and fall together.
    if trace.layers >= 8 and trace.experts >= 16:
        shared = load.mean(0)
        if shared.var() > 4 * load.var() / trace.layers > 0:
            yield (
                f"The same ids are busy in many layers (expert {shared.argmax()} averages {shared.max():.1f} times the "
                "mean). That is unusual in a trained router, and may inflate the skew of contiguous placement."
            )
    if trace.ids is not None:
        yield from _suspect_tokens(trace, trace.ids[:: max(len(trace.ids) // SAMPLE_TOKENS, 1)])


def _suspect_tokens(trace: Trace, ids: Ids) -> Iterator[str]:
    ordered = np.sort(ids.astype(np.int16))
    twice = ((np.diff(ordered) == 0) & (ordered[..., 1:] >= 0) & (ordered[..., 1:] < trace.experts)).any(2).mean()
    if twice:
        yield f"{twice:.2%} of selections name an expert twice, which no top-k router does."
    rows = ordered.reshape(len(ordered), -1)
    _, times = np.unique(rows.view(f"V{rows.shape[1] * 2}"), return_counts=True)
    could_vary = rows.shape[1] * np.log2(trace.experts) > 16
    if could_vary and not trace.suspect and times.max() > max(REPEATED_SHARE * len(rows), 8):
        yield f"{times.max() / len(rows):.0%} of tokens repeat one identical selection, as warm-up or padding would."
