"""How one layer's all-to-all grows with expert parallelism, under each dispatcher."""

from dataclasses import replace

import pandas as pd

from moesim.base.errors import divisors
from moesim.cost.dispatch import DISPATCHERS
from moesim.results.layer import layer_of
from moesim.train.job import Job
from moesim.train.plan.choices import Choices
from moesim.train.plan.defaults import complete_plan
from moesim.train.shared import Shared


def all_to_all_by_ep(job: Job, most: int) -> pd.DataFrame:
    """Forward dispatch and combine, with nothing overlapped, at each legal EP size up to `most`.

    Experts are placed contiguously, since a placement holds for one size only.
    """
    scenario, shared = replace(job.setup, placement="contiguous"), Shared()
    choices, held = Choices(job.model, job.topology, job.gpus), job.plan.replace(tp=job.plan.tp, pp=job.plan.pp)
    rows = []
    for ep in (size for size in divisors(job.model.experts) if 1 < size <= most):
        for dispatcher in DISPATCHERS:
            if plan := choices.with_value(held.replace(dispatcher=dispatcher), "ep", ep):
                complete = complete_plan(plan, job.model, job.topology, job.gpus)
                layer = layer_of(Job(scenario, complete, shared))
                rows.append((complete.dispatcher, ep, layer.dispatch_s + layer.combine_s))
    return pd.DataFrame(rows, columns=["dispatcher", "ep", "all_to_all_s"]).drop_duplicates(["dispatcher", "ep"])
