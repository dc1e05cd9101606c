# What does it take to serve this traffic? `moesim search` chooses the deployment, on at most these GPUs.
model: deepseek-v3
topology: h200
gpus: 64
serve: {engine: sglang}
workload: {trace: requests.csv, rate_per_s: 40}
placement: contiguous
