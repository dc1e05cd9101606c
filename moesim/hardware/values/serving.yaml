# Constants of whole serving runs: what an engine spends, or saves, beside the kernels that the tables time one by one.

small_kernel_share: {unit: ratio, range: [0.02, 5], prior: 1, fit: {serving_runs: [sglang, vllm, trtllm]},
  about: The time to start and drain a layer's dense kernels against the tables' with the engine's fusions and its untimed kernels}
small_kernel_slowdown: {unit: ratio, range: [0.3, 20], prior: 1, fit: {serving_runs: [cdna3]},
  about: That time on a GPU that no kernel table covers}
engine_kernel_speed: {unit: ratio, range: [0.1, 2], prior: 1, by_scope: {cdna3: 0.8}, fit: {serving_runs: [cdna3]},
  about: All of an engine's kernels against what the tables predict}
step_gap_us: {unit: us, range: [1, 100000], prior: 50,
  about: The GPU's wait between two steps}
step_request_us: {unit: us, range: [0.01, 1000], prior: 20, fit: {serving_runs: [all]},
  about: Host time for each request of a rank's batch beside the GPU's step}
compiled_step_request_us: {unit: us, range: [0.01, 1000], prior: 5, fit: {serving_runs: [all]},
  about: The same where the engine schedules in C++}
draft_gap_us: {unit: us, range: [1, 100000], prior: 300, fit: {serving_runs: [all]},
  about: The GPU's wait for each draft}
draft_verify_share: {unit: share of a step, range: [0.0001, 2], prior: 0.001, by_scope: {hopper: 0.1},
  fit: {serving_runs: [hopper]}, about: Added for each draft where the kernels that verify are slower than decode's}
engine_launch_us: {unit: us, range: [0.1, 2000], prior: 80, fit: {serving_runs: [sglang, vllm, trtllm]},
  about: Host time for each library call of a step without a whole CUDA graph}
request_latency_us: {unit: us, range: [1, 2000000], prior: 10000, fit: {serving_runs: [all]},
  about: A request's way through HTTP and the engine's processes}
tokenize_us: {unit: us, range: [0.001, 100], prior: 2, fit: {serving_runs: [all]},
  about: Front-end time of one prompt token}
output_lag_steps: {unit: decode steps, range: [0.01, 100], prior: 1,
  about: By which scheduling ahead delays a request's tokens}
first_call_us: {unit: us, range: [0.01, 1000000], prior: 300, by_scope: {cdna3: 1000},
  fit: {serving_runs: [all, cdna3]}, about: Added for each library call when a closed loop starts on a cold server}
first_connection_us: {unit: us, range: [1, 100000000], prior: 1000000, fit: {serving_runs: [all]},
  about: Added there while two pools connect}
kv_handshake_us: {unit: us, range: [1, 2000000], prior: 100000, fit: {serving_runs: [all]},
  about: Added to each KV transfer between pools}
old_release_overhead: {unit: share, range: [0.001, 10], prior: 0.3, by_scope: {cdna3: 1}, fit: {serving_runs: [all, cdna3]},
  about: What releases before 2026 add to the time of small kernels and of each request}
