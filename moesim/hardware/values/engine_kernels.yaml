# Constants of inference engines' kernels and collectives.
nvlink_all_to_all_us: {unit: us, range: [1, 200], prior: 15, about: The smallest call of TensorRT-LLM's all-to-all}
