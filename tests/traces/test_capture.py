import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

import moesim

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "pad_token_id": 0,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 4,
    "eos_token_id": 1,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 16},
    "qwen3_moe": {"num_experts": 16, "moe_intermediate_size": 16},
    "olmoe": {"num_experts": 16},
    "gpt_oss": {"num_local_experts": 16, "head_dim": 16},
    "deepseek_v3": {
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 16,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
    },
}


def tiny(family):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **FAMILIES[family]))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_trace_holds_what_the_experts_received_without_padding(family):
    model, received = tiny(family), []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, args: received.append(args[1]))
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    with moesim.record_routing(model) as recorder:
        model(torch.randint(2, 50, (2, 12)), mask.long())
    trace = recorder.trace()
    assert np.array_equal(trace.ids, torch.stack(received, 1)[mask.flatten()])
    assert (trace.experts, trace.seq_lens.tolist()) == (16, [12, 7])
    assert trace.layer_ids == ((1, 2) if family == "deepseek_v3" else (0, 1, 2))


MLA = {"kv_lora_rank": 8, "q_lora_rank": 8}
ROUTED = {"n_routed_experts": 16, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
QWEN = {"num_experts": 16, "moe_intermediate_size": 16}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "chunk_size": 16, "moe_latent_size": 16}
V4 = ROUTED | {"num_key_value_heads": 1, "q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "index_n_heads": 2}
NEWER = {
    "nemotron_h": (SIZES | ROUTED | MAMBA | {"hybrid_override_pattern": "ME*EM", "num_hidden_layers": 5}, (1, 3)),
    "qwen3_next": (SIZES | QWEN | {"num_hidden_layers": 4, "linear_key_head_dim": 8}, (0, 1, 2, 3)),
    "deepseek_v4": (SIZES | V4 | {"num_hidden_layers": 4}, (0, 1, 2, 3)),
    "longcat_flash": (
        SIZES | MLA | {"num_layers": 2, "num_hidden_layers": 4, "n_routed_experts": 16, "zero_expert_num": 8}
        | {"num_experts_per_tok": 6, "moe_topk": 6, "expert_ffn_hidden_size": 16, "ffn_hidden_size": 16},
        (0, 1),
    ),
    "qwen3_vl_moe": ({"text_config": SIZES | QWEN | {"head_dim": 128}, "vision_config": VISION}, (0, 1, 2)),
}  # fmt: skip


@pytest.mark.parametrize("family", NEWER)
def test_a_captured_trace_replays_in_the_moe_layers_of_its_model(family, tmp_path):
    torch.manual_seed(0)
    sizes, moe_layers = NEWER[family]
    builder = AutoModelForImageTextToText if "vision_config" in sizes else AutoModelForCausalLM
    network = builder.from_config(AutoConfig.for_model(family, **sizes))
    if family == "deepseek_v4":
        with moesim.record_routing(network) as recorder:
            network(torch.arange(2, 50)[None])
        assert recorder.trace().layer_ids == (3,) and "only expert 0" in recorder.trace().notes[0]
        for name, table in network.state_dict().items():
            if name.endswith("tid2eid"):
                table.copy_(torch.rand(50, 16).argsort()[:, :4])
    network.save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(50)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    trace = moesim.capture_trace(tmp_path, [" ".join(map(str, range(2, 50)))])
    assert (trace.layer_ids, trace.experts, trace.top_k) == (moe_layers, 16, 4)
    assert (trace.ids.min() < 0) == (family == "longcat_flash")
    moesim.write_trace(trace, tmp_path / "trace.npz")
    plan = {"global_batch": 2, "ep": 2, "seq_len": 24}
    document = {"model": tmp_path, "topology": "h100", "gpus": 2, "plan": plan, "routing": tmp_path / "trace.npz"}
    result = moesim.simulate(document)
    assert result.step.job.model.moe_layer_ids == moe_layers
    assert any(note.startswith("Routing replays all") for note in result.assumptions)


def test_each_rank_writes_a_file_and_recomputation_counts_once(tmp_path, monkeypatch):
    model = tiny("mixtral").train()
    model.gradient_checkpointing_enable()
    for rank in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(torch.distributed, "is_initialized", lambda: True)
            patch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
            with moesim.record_routing(model, tmp_path / "run.npz"):
                patch.undo()
                model(input_ids=torch.randint(2, 50, (2, 10))).logits.sum().backward()
    assert moesim.read_trace(tmp_path).seq_lens.tolist() == [10] * 4


def test_capture_command_stores_routing_only(tmp_path, cli):
    tiny("olmoe").save_pretrained(tmp_path / "model")
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "sea": 2, "salt": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text("sea salt " * 20)
    command = ("trace", "capture", tmp_path / "model", "--text", tmp_path / "text.txt", "--json", "-o")
    assert cli(*command, tmp_path / "trace", "--seq-len", 16, "--max-tokens", 36).json["tokens"] == 36
    stored = np.load(tmp_path / "trace")
    assert stored["seq_lens"].tolist() == [16, 16, 4]
    assert [key for key in stored if stored[key].size > 3] == ["topk_ids"]
    assert cli(*command, tmp_path / "text.txt").code == 2
