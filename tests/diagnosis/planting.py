"""Plants a cause in a simulated job, and writes what PyTorch's profiler would have recorded on each rank.

A trace holds kernels, the host's calls and step marks, under the names that real libraries give them. Nothing in it
names the cause, a part of moesim's breakdown or a wait: a rank that is early spins inside its collective.
"""

import random
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

import moesim
from moesim.accuracy.causes import CAUSES, explain_step
from moesim.hardware.topology import constants_for
from moesim.results.timeline import gpu_spans
from moesim.train.job import Job
from moesim.train.run import Run
from moesim.train.step import Step, prepare

PLANTED = ("fabric", "straggler", "skew", "host", "memory")
JOBS = [
    ({"base": "qwen3-30b-a3b", "layers": 4}, "h100", 16, {"ep": 16, "micro_batch": 2}),
    ({"base": "mixtral-8x7b", "layers": 4}, "h100", 16, {"ep": 8, "pp": 2}),
    ({"base": "deepseek-v2-lite", "layers": 4}, "h200", 16, {"ep": 16, "dispatcher": "deepep", "micro_batch": 2}),
    ({"base": "mixtral-8x7b", "layers": 3}, "a100", 8, {"ep": 4, "tp": 2, "recompute": "full"}),
    ({"base": "qwen3-235b-a22b", "layers": 3}, "h100", 16, {"ep": 8, "framework": "torchtitan"}),
]
KERNELS = {
    "attention": [
        "void flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 64, 4, cutlass::bfloat16_t>>(Flash_fwd_params)",
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7_64x128x128_4x1x1_kernel0_0",
    ],
    "dense_gemm": [
        "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT",
        "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_execute_segment_k_off_kernel__5x_cublas",
    ],
    "elementwise": [
        "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<c10::BFloat16>>(int)",
        "triton_poi_fused_mul_silu_0",
    ],
    "optimizer": ["void multi_tensor_apply_kernel<TensorListMetadata<4>, AdamFunctor<float, float, int>>(long)"],
}  # fmt: skip
GROUPED_GEMM = "void cutlass::device_kernel<cutlass::gemm::kernel::GemmUniversal<GroupProblemShape<int>>>(Params)"
SEND_RECEIVE = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"
ROLES = {
    "all_to_all": "EXPERT_MODEL_PARALLEL_GROUP",
    "tp": "TENSOR_MODEL_PARALLEL_GROUP",
    "cp": "CONTEXT_PARALLEL_GROUP",
    "dp": "DATA_PARALLEL_GROUP",
    "pp": "PIPELINE_MODEL_PARALLEL_GROUP",
}
KERNEL_NOISE = 0.02
ALLOCATOR_STALLS = 3


@dataclass(frozen=True)
class Case:
    scenario: dict
    """All that the diagnosis is told."""
    cause: str | None
    step: Step
    """The job as it really ran."""
    stall_s: float = 0.0


def scenario_of(job):
    model, topology, gpus, plan = job
    replicas = gpus // plan.get("tp", 1) // plan.get("cp", 1)
    plan = {"global_batch": 2 * replicas * plan.get("micro_batch", 1), "tp": 1, "pp": 1} | plan
    return {"model": model, "topology": topology, "gpus": gpus, "plan": plan}


def plant(document, cause, rng, model_error=0.0):
    """The cause makes a step 25% to 80% longer. None if it cannot. With `model_error`, the job's GPUs, links and host
    each differ from the scenario's by up to that share."""
    real = moesim.load(document)
    if model_error:
        real = _perturbed(real, rng, model_error)
    healthy, longer = prepare(real), rng.uniform(1.25, 1.8)
    if cause in (None, "memory"):
        return Case(document, cause, healthy, (longer - 1) * healthy.seconds if cause else 0.0)
    if (size := explain_step(CAUSES[cause], healthy, longer * healthy.seconds).size) is None:
        return None
    if cause == "straggler":
        slow = [{"part": "gpu", "rank": rng.randrange(real.gpus), "speed": 1 / size}]
        real = replace(real, topology=moesim.load_topology(real.topology.model_dump() | {"slow": slow}))
    else:
        real = CAUSES[cause].apply(real, size)
    return Case(document, cause, Step(Job(real, healthy.job.plan, healthy.job.shared)))


def _perturbed(scenario, rng, error):
    topology, software = scenario.topology, scenario.plan.software
    rates = ("bf16_tflops", "fp8_tflops", "hbm_tb_per_s", "nic_gbps", "nvlink_gb_per_s")
    changes = {name: getattr(topology, name) * rng.uniform(1 - error, 1 + error) for name in rates}
    usual = constants_for(topology, software)
    names = ("launch_us", "operator_us", "sync_us", "step_overhead_ms", "fused_kernel_speed")
    constants = {f"{software.name}.{name}": getattr(usual, name) * rng.uniform(1 - error, 1 + error) for name in names}
    changes["constants"] = tuple((dict(topology.constants) | constants).items())
    return replace(scenario, topology=topology.model_copy(update=changes))


def write_profiles(case, folder, rng):
    """One step. The nodes' clocks differ, and half of the jobs do not describe their process groups."""
    step, job = case.step, case.step.job
    style = {part: rng.choice(names) for part, names in KERNELS.items()}
    style["expert_gemm"] = rng.choice([GROUPED_GEMM, style["dense_gemm"]])
    described = rng.random() < 0.5
    stalls_s = sorted(rng.uniform(0.1, 0.8) * step.seconds for _ in range(ALLOCATOR_STALLS if case.stall_s else 0))
    clocks_s = [1e6 + rng.uniform(-0.05, 0.05) for _ in range(job.gpus)]
    for pipeline, own in _pipelines(step):
        for stage, gpus in enumerate(pipeline.gpus):
            by_position = {}
            for member, gpu in enumerate(gpus.tolist()):
                position = member // job.grid.ep_stride % job.plan.ep
                if position not in by_position:
                    by_position[position] = _launches(own, step, stage, position)
                events = _events(by_position[position], style, job.plan.dispatcher, described, rng)
                events += _host_calls(step.seconds, rng)
                _stall(events, stalls_s, case.stall_s / ALLOCATOR_STALLS)
                for event in events:
                    event["ts"], event["dur"] = 1e6 * (event["ts"] + clocks_s[gpu // 8]), 1e6 * event["dur"]
                trace = {"distributedInfo": {"rank": gpu, "world_size": job.gpus}, "traceEvents": events}
                Path(folder, f"worker{gpu}.pt.trace.json").write_bytes(msgspec.json.encode(trace))


def _pipelines(step):
    job = step.job
    for pipeline in Job(job.setup, job.plan, job.shared, fold=False).pipelines:
        own = copy(step)
        own.run = Run(job, step.program, step.weights, pipeline, step.chunks_of(pipeline))
        yield pipeline, own


def _launches(own, slowest, stage, position):
    """(part, name, start, end) of each kernel, with every wait turned into what a GPU does meanwhile."""
    spans, found, waits_s = list(gpu_spans(own, stage, position)), [], {}
    first_part = {span.name[:-2]: span.part for span in spans if span.name.endswith(" F")}
    late_s, last_compute = max(slowest.run.reduced_s) - max(own.run.reduced_s), None
    for span in spans:
        part, start_s, end_s = span.part, float(span.start_s), float(span.start_s + span.duration_s)
        if part == "waiting" and span.stream != "compute":
            if span.name.endswith(": wait"):  # for another rank; while it waits for its host, nothing runs
                waits_s[span.stream] = span.duration_s
        elif part == "waiting":  # jitter: the kernels before it took longer
            found[last_compute][3] += end_s - start_s
        elif part != "host":
            start_s -= float(waits_s.pop(span.stream, 0.0))
            if start_s >= max(own.run.reduced_s) - 1e-9:
                start_s, end_s = start_s + late_s, end_s + late_s
            last_compute = len(found) if span.stream == "compute" else last_compute
            part = first_part.get(span.name[:-2], "elementwise") if part == "recompute" else part
            found.append([part, span.name, start_s, end_s])
    starts_s, ends_s = own.run.events.starts_s[stage], own.run.events.ends_s[stage]
    if own.job.plan.pp > 1:
        found += [["pp", "receive", a, b] for a, b in zip([0.0, *ends_s], starts_s, strict=False) if b > a]
    # The gradients' norm, for which all ranks meet
    found.append(["dp", "norm", own.run.own_reduced_s[stage], max(slowest.run.reduced_s) + 1e-5])
    return found


def _events(launches, style, dispatcher, described, rng):
    events, speed = [], 1 - abs(rng.gauss(0, KERNEL_NOISE / 2))
    for part, name, start_s, end_s in launches:
        seconds, args = end_s - start_s, {}
        if part in style:
            kernel, seconds = style[part], seconds * speed * (1 - abs(rng.gauss(0, KERNEL_NOISE)))
        elif part == "all_to_all" and dispatcher != "alltoall":
            kernel = f"void deep_ep::internode::{name.split()[0]}<false, 8>(int4*, float*)"
        else:
            operation = "AllGather" if "gather" in name else "AllReduce" if name == "norm" else "ReduceScatter"
            kernel = SEND_RECEIVE if part in ("all_to_all", "pp") else f"ncclDevKernel_{operation}_RING_LL(ncclWork*)"
            args = {"Collective name": {"all_to_all": "all_to_allv", "pp": "send"}.get(part, operation.lower())}
            args["Process Group Description"] = ROLES[part] if described else "undefined"
        events.append(
            {"ph": "X", "cat": "kernel", "name": kernel, "pid": 0, "ts": start_s, "dur": seconds, "args": args}
        )
    return events


def _host_calls(step_s, rng):
    """Healthy jobs call the allocator now and then too."""
    calls = [("cudaMalloc", 2e-4), ("cudaFree", 1e-4), ("cudaStreamSynchronize", 2e-3), ("cudaLaunchKernel", 1e-5)] * 2
    events = [_call("cuda_runtime", name, rng.uniform(0, 0.9 * step_s), seconds) for name, seconds in calls]
    return [*events, _call("user_annotation", "ProfilerStep#12", 0.0, step_s)]


def _call(category, name, start_s, seconds):
    return {"ph": "X", "cat": category, "name": name, "pid": 4242, "ts": start_s, "dur": seconds}


def _stall(events, stalls_s, seconds):
    """The allocator returns its cache to the driver and asks again, and nothing is launched meanwhile."""
    for at_s in reversed(stalls_s):
        for event in events:
            if event["ts"] >= at_s:
                event["ts"] += seconds
            elif event["cat"] == "user_annotation":
                event["dur"] += seconds
        events += [
            _call("cuda_runtime", "cudaFree", at_s, 0.6 * seconds),
            _call("cuda_runtime", "cudaMalloc", at_s + 0.6 * seconds, 0.3 * seconds),
        ]


def diagnose_planted(document, cause, seed, folder, model_error=0.0):
    rng = random.Random(seed)
    if not (case := plant(document, cause, rng, model_error)):
        return None
    write_profiles(case, folder, rng)
    return moesim.diagnose([folder, case.scenario])
