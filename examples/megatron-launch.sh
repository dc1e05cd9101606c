#!/bin/bash
# Qwen3-30B-A3B on four H100 nodes: a launch script to try `moesim import` on. It has not been run on a cluster.
#SBATCH --nodes=4
#SBATCH --gres=gpu:h100:8
#SBATCH --ntasks-per-node=1

export CUDA_DEVICE_MAX_CONNECTIONS=1
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

PP=${PP:-2}
EP=${EP:-8}
SEQ_LEN=4096
GLOBAL_BATCH=$((SLURM_NNODES * 128))

MODEL_ARGS=(
  --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144
  --num-attention-heads 32 --group-query-attention --num-query-groups 4
  --kv-channels 128 --qk-layernorm --swiglu --disable-bias-linear
  --normalization RMSNorm --position-embedding-type rope
  --vocab-size 151936 --untie-embeddings-and-output-weights
  --seq-length $SEQ_LEN --max-position-embeddings $SEQ_LEN
)

MOE_ARGS=(
  --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768
  --moe-token-dispatcher-type alltoall  # or flex, for DeepEP
  --moe-grouped-gemm --moe-permute-fusion --moe-router-fusion
  --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-3
)

PLAN_ARGS="--tensor-model-parallel-size 1 \
  --pipeline-model-parallel-size $PP \
  --expert-model-parallel-size $EP \
  --micro-batch-size 1 --global-batch-size $GLOBAL_BATCH \
  --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
  --recompute-granularity selective --recompute-modules layernorm moe_act"
if [ "$PP" -gt 1 ]; then
  PLAN_ARGS="$PLAN_ARGS --num-layers-per-virtual-pipeline-stage 6"
fi

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 --numa-binding node \
  --rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:29500" \
  pretrain_gpt.py "${MODEL_ARGS[@]}" "${MOE_ARGS[@]}" $PLAN_ARGS \
  --bf16 --cross-entropy-loss-fusion --lr 3e-4 --train-iters 1000 \
  --tokenizer-type HuggingFaceTokenizer --tokenizer-model Qwen/Qwen3-30B-A3B \
  --data-path "$DATA_PATH" --save "$CHECKPOINT_DIR" 2>&1 | tee train.log
