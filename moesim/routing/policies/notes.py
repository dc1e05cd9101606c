"""What a user should know about a policy's result."""

from collections.abc import Sequence

import numpy as np

from moesim.model.architecture import Model
from moesim.routing.policies.router import Routed, Router
from moesim.routing.spec import SCORED


def dropped_share(batches: Sequence[Routed]) -> float:
    dropped = sum(batch.dropped for batch in batches)
    return dropped / (dropped + sum(int(np.count_nonzero(batch.ids >= 0)) for batch in batches))


def policy_notes(router: Router, model: Model, batches: Sequence[Routed] = ()) -> tuple[str, ...]:
    routing, policy, limit = router.routing, router.policy, router.model
    notes = [f"routing is the {policy} policy (seed {routing.seed})"]
    if policy in SCORED:
        notes[0] += f" on synthetic logits with skew {routing.skew:g}, lasting_skew {routing.option('lasting_skew'):g}"
    if limit.top_groups < limit.groups:
        notes.append(f"a token uses at most {limit.top_groups} of {limit.groups} groups of experts")
    elif model.top_groups < model.groups:
        notes.append(f"{policy} routing lifts the model's limit of {model.top_groups} of {model.groups} groups a token")
    if policy in ("gshard", "expert-choice"):
        experts = np.concatenate([np.count_nonzero(batch.ids >= 0, axis=1) for batch in batches])
        notes.append(
            f"tokens get {experts.min()} to {experts.max()} experts, {experts.mean():.2f} on average, and "
            f"{(experts == 0).mean():.1%} get none; MFU counts top_k = {model.top_k}"
        )
    if policy in ("sinkhorn", "base", "expert-choice"):
        notes.append(f"{policy} balances each rank's micro-batch apart, and its solver's time is not simulated")
    return tuple(notes)
