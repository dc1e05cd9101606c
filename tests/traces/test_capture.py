import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
