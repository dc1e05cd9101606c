"""What a job trains, whatever its degrees: its parameters, and the FLOPs that count towards MFU."""

from functools import partial

from moesim.model.blocks import table_parameters
from moesim.model.operators import Shard
from moesim.model.sizes import TRAINING_PASSES, flops_per_token
from moesim.train.job import Job
from moesim.train.packing import packed
from moesim.train.trained_blocks import trained_blocks


def trained_flops_per_token(job: Job) -> float:
    """A frozen weight has no gradient, and the adapters' own products are too few to count."""
    passes = TRAINING_PASSES - 1 if job.plan.lora_rank else TRAINING_PASSES
    masked = partial(packed, packing=job.packing._replace(dense_mask=False)) if job.packing else None
    return flops_per_token(job.model, job.plan.seq_len, passes, masked)


def trainable_parameters(job: Job) -> int:
    model = job.model
    blocks = trained_blocks(model, Shard(job.shard.batch, kernels=job.shard.kernels), None, job.lora, 0)
    in_blocks = sum(block.dense_parameters + block.expert_parameters * model.experts for block in blocks)
    return in_blocks + trained_table_parameters(job)


def trained_table_parameters(job: Job) -> int:
    """Of the embedding and the head."""
    return 0 if job.lora else table_parameters(job.model, 1) * (1 if job.model.tied_embeddings else 2)
