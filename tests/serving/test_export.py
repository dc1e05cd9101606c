"""Exported launches run under bash, with programs that only record how they were called."""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from importlib.util import find_spec
from math import inf
from pathlib import Path

import pytest

import moesim
from moesim.base.errors import InputError
from moesim.routing.placement import contiguous
from moesim.routing.placement_files import write_placement_file
from moesim.serve.service import Service

DEPLOYMENTS = int(os.environ.get("MOESIM_EXPORT_DEPLOYMENTS", "50"))  # for each engine
RECORDER = """#!/bin/sh
printf '%s\\0' "${0##*/}" "$@" > "$CALLS/$$.words"
env -0 > "$CALLS/$$.environment"
for word; do case $word in */*.json) cp "$word" "$CALLS/$$.placement";; esac; done
"""
DISPATCHERS = {
    "sglang": {"nvlink": "flashinfer_nvlink_one_sided", "deepep": "deepep/normal", "deepep-low-latency": "deepep/auto"},
    "vllm": {
        "allreduce": "allgather_reducescatter",
        "allgather": "allgather_reducescatter",
        "alltoall": "alltoall_batched",
        "nvlink": "flashinfer_nvlink_one_sided",
        "deepep": "deepep_high_throughput",
        "deepep-low-latency": "deepep_low_latency",
    },
}


def scenario(gpus=8, model="deepseek-v3", topology="h200", workload=None, others=None, **serve):
    document = {"model": model, "topology": topology, "gpus": gpus, "serve": serve, **(others or {})}
    return moesim.load(document | {"workload": workload or {"concurrency": 64}})


class Cluster:
    def __init__(self, folder):
        self.folder, self.calls, programs = folder, folder / "calls", folder / "bin"
        for each in (self.calls, programs):
            each.mkdir()
        for name in ("sglang", "vllm", "vllm-router", "python3"):
            (programs / name).write_text(RECORDER)
            (programs / name).chmod(0o755)
        self.environment = {"PATH": f"{programs}:{os.defpath}", "CALLS": str(self.calls), "MODEL": "checkpoint"}
        self.environment["TMPDIR"] = str(folder)

    def start(self, script, nodes, *arguments, **environment):
        (self.folder / "launch.sh").write_text(script)
        hosts = {"NODES": " ".join(f"node{at}" for at in range(nodes))}
        return subprocess.Popen(
            ["bash", "launch.sh", *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | hosts | environment,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, **environment):
        """The calls that one part of the script makes."""
        process = self.start(*arguments, **environment)
        assert not process.communicate()[1] and not process.returncode
        calls = []
        for path in sorted(self.calls.glob("*.words")):
            pairs = (each.split("=", 1) for each in path.with_suffix(".environment").read_text().split("\0")[:-1])
            own = {name: value for name, value in pairs if name.startswith(("SGLANG", "VLLM", "CUDA"))}
            calls.append({"words": path.read_text().split("\0")[:-1], "environment": own})
            if (placement := path.with_suffix(".placement")).exists():
                calls[-1]["placement"] = json.loads(placement.read_text())
        for path in self.calls.iterdir():
            path.unlink()
        return calls


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def value(call, option):
    return call["words"][call["words"].index(f"--{option}") + 1]


def drawn_scenario(draw, engine):
    stage, pp, replicas = draw.choice([2, 4, 8, 8, 16, 32]), draw.choice([1, 1, 1, 2]), draw.choice([1, 1, 2])
    dp = draw.choice([1, stage, stage, stage // 2])
    serve = {"tp": stage // dp, "dp": dp, "ep": draw.choice([1, stage // 2, stage, stage, stage]), "pp": pp}
    choices = {
        "weights": ["bf16", "fp8", "nvfp4", "mxfp4", "int4"],
        "kv_cache": ["fp8"],
        "dispatcher": ["alltoall", "nvlink", "deepep", "deepep-low-latency", "deepep-low-latency"],
        "two_batch_overlap": [True],
        "draft_tokens": [1, 3],
        "max_batch": [3, 48, 200],
        "max_step_tokens": [1024, 16384],
        "memory_share": [0.8, 0.95],
        "redundant_experts": [32, 64],
        "prefill_gpus": [4, 8, 16],
    }
    serve |= {name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.45}
    workload = {"input_len": draw.randint(100, 4000), "output_len": draw.randint(10, 1000)}
    workload |= draw.choice([{"concurrency": 256}, {"rate_per_s": 2.5}, {"requests": 100}])
    workload |= draw.choice([{}, {"length_spread": 0.3}, {"prefix_hit_share": 0.5}])
    others = {"placement": draw.choice(["contiguous", "contiguous", "eplb", "round-robin"])}
    gpus, topology = stage * pp * replicas + serve.get("prefill_gpus", 0), draw.choice(["b200", "gb200-nvl72"])
    return scenario(gpus, topology=topology, workload=workload, others=others, engine=engine, **serve)


def drawn_launches(engine, number):
    draw = random.Random(0)
    for _ in range(100 * number):
        try:
            drawn = drawn_scenario(draw, engine)
            launch = moesim.export_launch(drawn, allow_oom=True)
        except InputError:
            continue
        yield Service(drawn), launch.text
        if not (number := number - 1):
            return
    pytest.fail("too few deployments could be exported")


def node_count(service):
    return -(-service.gpus // service.topology.gpus_per_node)


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_every_gpu_and_port_is_taken_once(engine, cluster):
    for service, script in drawn_launches(engine, 12):
        nodes, taken = node_count(service), 0
        for node in range(nodes):
            calls = cluster.run(script, nodes, "node", node)
            every = ",".join(map(str, range(service.topology.gpus_per_node)))
            gpus = [gpu for call in calls for gpu in call["environment"].get("CUDA_VISIBLE_DEVICES", every).split(",")]
            ports = [value(call, "port") for call in calls if "--port" in call["words"]]
            assert len(set(gpus)) == len(gpus) and len(set(ports)) == len(ports)
            assert all(value(call, "host") == f"node{node}" for call in calls if "--host" in call["words"])
            taken += len(gpus)
        assert taken == service.gpus


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_the_engine_itself_resolves_the_commands_to_the_deployment(engine, cluster, tmp_path):
    if not find_spec(engine):
        pytest.skip(f"{engine} is not installed")
    config = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "num_nextn_predict_layers": 1}
    nvfp4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": []}}
    for name, more in (("checkpoint", {}), ("nvfp4", nvfp4)):  # the other formats can be made while loading
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"} | more))
    launches = []
    for service, script in drawn_launches(engine, DEPLOYMENTS):
        nodes = node_count(service)
        cluster.environment["MODEL"] = "nvfp4" if service.serve.weights == "nvfp4" else "checkpoint"
        parts = [("node", at) for at in range(nodes)] + [("benchmark",)]
        if sum(pool.replicas for pool in service.pools) > 1:
            parts.append(("router",))
        launches.append((service, [(part[0], call) for part in parts for call in cluster.run(script, nodes, *part)]))
    (tmp_path / "commands.json").write_text(json.dumps([call for _, calls in launches for _, call in calls]))
    program = [sys.executable, Path(__file__).with_name("engine_parsers.py"), engine, "commands.json", "results.json"]
    apart = {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    subprocess.run(program, cwd=tmp_path, env=os.environ | apart, check=True)

    results = json.loads((tmp_path / "results.json").read_text())
    assert not [each["error"] for each in results if "error" in each]
    unread = iter(results)
    for service, calls in launches:
        read = {"node": [], "benchmark": [], "router": []}
        for part, _ in calls:
            read[part].append(next(unread))
        for pool in service.pools:
            servers = [each for each in read["node"] if each["role"] == pool.role]
            check_pool(service, pool, servers)
            for router in read["router"]:
                leaders = [each for each in servers if each["nodes"][0] == 0]
                urls = [[at["url"], at["bootstrap_port"]] if pool.role == "prefill" else at["url"] for at in leaders]
                assert sorted(router[pool.role]) == sorted(urls)
        (load,), workload = read["benchmark"], service.setup.workload
        assert load.pop("lengths") == pytest.approx([workload.input_len, workload.output_len], abs=1)
        assert load == {
            "requests": len(service.requests),
            "users": workload.concurrency,
            "rate": workload.rate_per_s or inf,
        }


def check_pool(service, pool, servers):
    engine, nodes = service.serve.engine, max(pool.gpus // pool.replicas // service.topology.gpus_per_node, 1)
    assert Counter(tuple(each["nodes"]) for each in servers) == {(at, nodes): pool.replicas for at in range(nodes)}
    expected = {
        "degrees": list(pool.degrees),
        "drafts": service.drafts,
        "redundant_experts": pool.redundant_experts,
        "rebalances": service.setup.placement == "eplb" and pool.ep > 1,
        "two_batch_overlap": pool.two_batch_overlap,
        "fp8_cache": service.serve.kv_cache == "fp8",
    }
    if pool.role != "decode":
        expected["max_step_tokens"] = pool.max_step_tokens
    if service.setup.serve.max_batch and pool.role != "prefill":
        expected["max_batch"] = pool.max_batch
    if pool.ep > 1:
        dispatcher = pool.dispatcher.removesuffix("-low-latency") if pool.role == "prefill" else pool.dispatcher
        spelled = DISPATCHERS[engine].get(dispatcher, "none")
        expected["dispatcher"] = spelled.replace("auto", "low_latency") if pool.role == "decode" else spelled
    for server in servers:
        assert {name: server[name] for name in expected} == expected
        assert 1 <= server["max_batch"] <= pool.max_batch


def test_sglang_takes_limits_per_server_and_vllm_per_rank(cluster):
    wide = scenario(16, dp=16, max_batch=32, max_step_tokens=2048, dispatcher="deepep")
    (sglang,), (vllm,) = (cluster.run(moesim.export_launch(wide, to).text, 2, "node", 1) for to in ("sglang", "vllm"))
    assert (value(sglang, "max-running-requests"), value(sglang, "chunked-prefill-size")) == ("512", "32768")
    assert (value(vllm, "max-num-seqs"), value(vllm, "max-num-batched-tokens")) == ("32", "2048")
    assert (value(sglang, "dist-init-addr"), value(vllm, "master-addr")) == ("node0:20000", "node0")
    assert "--headless" in vllm["words"]


def test_sglangs_static_memory_is_the_weights_and_the_cache_as_priced(cluster):
    priced = scenario(tp=8, memory_share=0.85)
    (call,), service = cluster.run(moesim.export_launch(priced).text, 1, "node", 0), Service(priced)
    memory = service.memory(service.decode_pool)
    share = (memory.weights_bytes + memory.kv_cache_bytes) / (priced.topology.memory_gib * 2**30)
    assert float(value(call, "mem-fraction-static")) == pytest.approx(share, abs=1e-3) and share < 0.845


def test_an_open_batch_is_sized_for_the_workload(cluster):
    launch = moesim.export_launch(scenario(16, dp=16, workload={"concurrency": 1600}))
    (call,) = cluster.run(launch.text, 2, "node", 0)
    assert value(call, "max-running-requests") == "3200" and "200 requests a rank" in launch.notes[0]
    assert call["environment"] == {"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "256"}


def test_the_script_carries_its_placement(cluster, tmp_path):
    model, path = moesim.load_model("deepseek-v3"), tmp_path / "placement.yaml"
    slots = contiguous(256, 8, 264).slots[:, ::-1]
    write_placement_file(path, slots, model, 8)
    placed = scenario(dp=8, others={"placement": str(path)})
    script = moesim.export_launch(placed, allow_oom=True).text
    with pytest.raises(InputError, match="placement: it loads no placement file"):
        moesim.export_launch(placed, "vllm")
    path.unlink()
    (call,) = cluster.run(script, 1, "node", 0)
    rows = call["placement"]["physical_to_logical_map"]
    assert len(rows) == 61 and rows[3:] == slots.tolist() * 58 and value(call, "ep-num-redundant-experts") == "8"
    assert not Path(value(call, "init-expert-location")).exists()


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_users_text_stays_text(engine, cluster, tmp_path):
    text = "a b'\"$(touch ran)`touch ran`\ntouch ran"
    (trace := tmp_path / f"{text}.csv").write_text("arrival_s,input_len,output_len\n0,100,10\n1,200,20\n4,300,30\n")
    named = scenario(engine=engine, workload={"trace": str(trace)}, others={"name": text})
    launch = moesim.export_launch(named)
    (server,) = cluster.run(launch.text, 1, "node", 0, "--further", text, MODEL=text)
    (load,) = cluster.run(launch.text, 1, "benchmark", MODEL=text)
    assert server["words"].count(text) == 2 and not (tmp_path / "ran").exists()
    assert [value(load, each) for each in ("model", "random-input-len", "request-rate")] == [text, "200", "0.5"]
    assert "does not replay" in launch.notes[-1]


def test_one_node_and_the_router_listen_on_loopback_unless_told(cluster):
    script = moesim.export_launch(scenario(model="qwen3-30b-a3b", tp=4)).text
    calls = [call for part in (("node", 0), ("router",), ("benchmark",)) for call in cluster.run(script, 0, *part)]
    assert [value(call, "host") for call in calls] == ["127.0.0.1"] * 4


@pytest.mark.parametrize(
    ("nodes", "arguments", "environment", "message"),
    [
        (1, ["node", 0], {}, "2 nodes"),
        (2, ["node", 2], {}, "0 to 1"),
        (2, [], {}, "Usage"),
        (2, [], {"MODEL": ""}, "fp8"),
    ],
)
def test_the_script_says_what_it_lacks(nodes, arguments, environment, message, cluster):
    process = cluster.start(moesim.export_launch(scenario(16, dp=16)).text, nodes, *arguments, **environment)
    assert message in process.communicate()[1] and process.returncode and not list(cluster.calls.iterdir())


def test_stopping_a_node_stops_its_servers(cluster, tmp_path):
    (tmp_path / "bin/sglang").write_text('#!/bin/sh\ntouch "$CALLS/$$"\nexec sleep 60\n')
    process = cluster.start(moesim.export_launch(scenario(model="qwen3-30b-a3b", tp=4)).text, 1, "node", 0)
    while len(list(cluster.calls.iterdir())) < 2:
        assert process.poll() is None
        time.sleep(0.01)
    process.terminate()
    assert process.communicate(timeout=20)[1] == ""  # a server that lived on would hold the pipe open


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"engine": "trtllm"}, "--to sglang"),
        ({"engine": "deepseek"}, "--to sglang"),
        ({"phase": "decode"}, "serve.phase"),
        ({"dp": 8, "dispatcher": "alltoall"}, "serve.dispatcher"),
        ({"tp": 4, "pp": 2, "draft_tokens": 1}, "serve.draft_tokens"),
        ({"model": "gpt-oss-20b", "draft_tokens": 1}, "model.mtp_layers"),
        ({"dp": 8, "dispatcher": "deepep-low-latency", "max_batch": 600, "draft_tokens": 1}, "max_batch = 600 .* 512"),
        ({"gpus": 12, "dp": 12, "ep": 12}, "unevenly"),
        ({"gpus": 16, "tp": 4, "pp": 2, "prefill_gpus": 8}, "serve.pp above 1"),
        ({"gpus": 4}, "does not fit"),
        ({"engine": "vllm", "tp": 8, "ep": 2}, "serve.ep = 2"),
        ({"engine": "vllm", "gpus": 16, "prefill_gpus": 8, "prefill_tp": 8, "prefill_ep": 4}, "serve.prefill_ep = 4"),
        ({"engine": "vllm", "dp": 8, "dispatcher": "deepep-low-latency"}, "would carry prefill"),
        ({"engine": "vllm", "dp": 8, "others": {"placement": "round-robin"}}, "placement: round-robin"),
    ],
)
def test_what_cannot_run_as_priced_names_its_field(fields, message):
    with pytest.raises(InputError, match=message):
        moesim.export_launch(scenario(**fields))


def test_another_engine_keeps_the_degrees_and_says_what_was_priced(cluster):
    launch = moesim.export_launch(scenario(16, engine="trtllm", dp=16, dispatcher="deepep"), " vLLM")
    (call,) = cluster.run(launch.text, 2, "node", 0)
    assert launch.framework == "vllm" and value(call, "data-parallel-size") == "16"
    assert "priced for trtllm" in launch.notes[0] and "# Note: it was priced for trtllm" in launch.text


def test_the_command_writes_the_script_and_keeps_its_input(cli, tmp_path):
    path, text = tmp_path / "service.yaml", "{model: deepseek-v3, topology: h200, gpus: 8, serve: {engine: trtllm}}"
    path.write_text(text)
    refused = cli("export", path)
    assert refused.code == 2 and "--to" in refused.err
    assert cli("export", path, "--to", "megatron").code == 2
    assert cli("export", path, "--to", "vllm", "-o", path, "--overwrite").code == 2 and path.read_text() == text
    assert cli("export", path, "--to", "vllm", "-o", tmp_path / "launch.sh").code == 0
    launch = cli("export", path, "--to", "vllm", "--json").json
    assert launch["framework"] == "vllm" and launch["text"] == (tmp_path / "launch.sh").read_text()


def test_a_warm_up_sends_other_prompts_than_the_benchmark(cluster):
    launch = moesim.export_launch(scenario(workload={"concurrency": 4, "warmed_up": True, "seed": 7}))
    (load,) = cluster.run(launch.text, 1, "benchmark")
    assert value(load, "seed") == "7" and launch.notes[-1].endswith("benchmark --seed 8")
