# How a profile's names are sorted. Each entry is a part and regular expressions, in which case does not matter.
# Within a section the first match wins.

# A kernel's name without its parameters, or in a profile of the CPU an operator's name.
# `collective` and `send_receive` are told apart further by `groups` and `collectives`.
kernels:
  # Inductor names a kernel after every operator that it stands next to, attention and collectives included.
  - elementwise: ['^triton_(poi|red|per|spl|mix)_']
  - optimizer: ['^triton_for_', '(?<!h)adam', 'lamb(?!da)', sgd, adagrad, multi_tensor_apply, '^aten::_foreach_']
  # PyTorch's own, and the helpers of the libraries below
  - elementwise:
      [at::native::(?!.*(flash|fmha|gemm|gemv)), dispatch_layout, 'hybrid_?ep::.*(scan|permute|pad_)',
       'gemm::.*(utils::|transpose|pack_)', '(setup|set|prepare|get)_?group(ed)?_?gemm', 'flashinfer::(norm|activation)']

  # DeepEP, HybridEP, MORI, pplx
  - all_to_all:
      [deep_?ep, '::ep::', '(inter|intra)node(_ll)?::', hybrid_?ep, '\bep(dispatch|combine)', notify_dispatch,
       cached_notify, '\b(dispatch|combine)kernel', all_?to_?all, '\ba2a']
  - send_receive: ['(nccl|rccl).*(send|recv)', '^gloo:(send|recv)']
  - tp: [userbuffers, '^memcpy ptop']
  - collective:
      [nccl, rccl, msccl, nvshmem, rocshmem, '^gloo:', all_?reduce, all_?gather, reduce_?scatter, cross_device_reduce]
  - offload: ['^memcpy (htod|dtoh)', copy(hosttodevice|devicetohost)]

  - elementwise: ['^[^<]*(rotary|(?<!p)rope|qk_?norm)']
  # FlashAttention, cuDNN, xFormers, FlexAttention, AOTriton, CK and AITER; then Mamba's and linear attention's scans
  - attention:
      [flash, fmha, sdpa, attention, attn, '(\b|_)mla(\b|_)', '^bwd_(kernel_(dk_dv|dq|fuse)|preprocess)',
       'cudnn.*(compute_dot_do_o|convert_dq|qkv_tma)', '^_(fwd|bwd)_kernel', 'scaled_.*masked_softmax', mqa_logits,
       selective_scan, '_chunk_(scan|state|cumsum)', _state_passing, _bmm_chunk, delta_rule, '^chunk_.*kernel',
       '(recompute_w_u|wy_repr|solve_tril|inverse_kernel)']
  - unsorted: ['implicit_?gemm', 'convol', scudnn, '(fprop|[dw]grad)_optimized', winograd]
  # CUTLASS, DeepGEMM (whose GemmType 0 is dense), CK, Triton and MegaBlocks
  - expert_gemm:
      ['group(ed)?_?(gemm|mm|matmul)(?!::)', gemm_?grouped, groupproblemshape, '[mk]_?grouped', 'gemmtype\)[1-9]',
       'moe_?(gemm|matmul)', 'fused_moe_kernel', '\bfmoe', '(\b|_)t?gmm(\b|_)', matmul_ogs, '^_(sdd|dsd|dds)_kernel']
  # cuBLAS, CUTLASS, DeepGEMM, Triton, and Tensile for rocBLAS and hipBLASLt
  - dense_gemm:
      ['(?<!fb)gem[mv]', nvjet, xmma, wmma, cublas, splitkreduce, 'cutlass.*tensorop', '^(custom_)?cijk_', matmul,
       '^triton_(tem_|mm|bmm)', '^aten::(linear|(add|b|badd|_scaled_)?b?mm|einsum)$', marlin]
  - elementwise:
      ['^mem(cpy|set)', rocclr, '^copy', '^fill', '^aten::', '^triton_', transformer_engine, fbgemm, 'cub::', rocprim,
       thrust, elementwise, norm, '(\b|_)(ln|bn)_', cucomputep?, softmax, cross_?entropy, loss, glu, gelu, silu, relu,
       dropout, cast, quant, amax, scal(e|ing), swizzle, transpose, nchw, permut, sort, topk, top_k, gather, scatter,
       index, indices, embedding, row_id_map, mapping, moe_align, rout(er|ing), histogram, count, reduce, copy, fill,
       '(\b|_)(un)?pad', expand, conv1d, sinkhorn, liger]

# The operator that launched a GEMM. Transformer Engine's experts use the same cuBLAS kernels as its dense layers.
operators:
  - expert_gemm: ['group(ed)?_?(linear|gemm|mm|mlp)', experts?]

# A collective's process group, as Megatron and PyTorch's device meshes describe them
groups:
  - dp: [data_parallel, '(\b|_)e?(dp|fsdp|hsdp)(\b|_)', embedding, optimizer]
  - pp: [pipeline, '(\b|_)pp(\b|_)']
  - cp: [context_parallel, '(\b|_)cp(\b|_)']
  - all_to_all: ['expert_(tensor_and_)?model_parallel', '(\b|_)ep(\b|_)']
  - tp: [tensor, '(\b|_)e?tp(\b|_)']

# What PyTorch calls the collective, where its group says nothing. NCCL runs an all-to-all as sends and receives.
collectives:
  - all_to_all: [all_?to_?all]
  - pp: ['^(send|recv)']

# Calls on the host that explain why the GPU stood idle
stalls:
  - allocator: ['^(cuda|hip)(malloc|free)(_v\d+)?$', '^(cu|hip)mem(create|map|unmap|release|setaccess)$']
  - data_loader: ['enumerate\(dataloader\)', data_?load, get_batch, batch.generator]
  - garbage_collection: ['^python gc', 'gc\.collect', 'built-in function collect']
