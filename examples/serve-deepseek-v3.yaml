# DeepSeek-V3 behind SGLang, with a pool that prefills and a pool that decodes.
model: deepseek-v3
topology: h200
gpus: 48
serve:
  engine: sglang
  weights: fp8
  dp: 32
  ep: 32
  draft_tokens: 1
  prefill_gpus: 16
workload: {input_len: 4096, output_len: 1024, length_spread: 0.2, concurrency: 256}
routing: natural
