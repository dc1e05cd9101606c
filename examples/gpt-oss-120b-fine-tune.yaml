# Supervised fine-tuning of gpt-oss-120b on one node, with TRL or Axolotl: 100M tokens of packed conversations.
model: gpt-oss-120b
topology: h100
gpus: 8
train_tokens: 1.0e+8
plan:
  framework: transformers
  global_batch: 32
  seq_len: 4096
  recompute: full
  attention_kernel: flash3
  packed: true
  mean_document_len: 1000
