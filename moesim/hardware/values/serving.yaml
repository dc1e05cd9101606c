# Constants of whole serving runs: what an engine spends besides the kernels that the tables time.

layer_glue_us: {unit: us, range: [0.01, 500], prior: 10,
  about: A layer's small kernels and gaps that no table times}
step_gap_us: {unit: us, range: [1, 100000], prior: 300,
  about: The GPU's wait between two steps}
step_request_us: {unit: us, range: [0.01, 1000], prior: 3,
  about: More of it for each request of a rank's batch}
draft_gap_us: {unit: us, range: [1, 100000], prior: 300,
  about: More of it for each draft}
eager_layer_us: {unit: us, range: [1, 20000], prior: 1000,
  about: Host time of one layer in a step without a CUDA graph}
request_latency_us: {unit: us, range: [1, 2000000], prior: 10000,
  about: A request's way through HTTP and the engine's processes}
tokenize_us: {unit: us, range: [0.001, 100], prior: 2,
  about: Front-end time of one prompt token}
kv_handshake_us: {unit: us, range: [1, 2000000], prior: 50000,
  about: Added to each KV transfer between pools}
overhead_per_year: {unit: exponent, range: [0.001, 2], prior: 0.3,
  about: How fast those overheads grow with a release's age}
