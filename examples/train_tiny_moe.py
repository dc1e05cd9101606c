"""Trains a tiny MoE three ways, records how it routes, and prices each routing on a cluster.

    python examples/train_tiny_moe.py -o traces

The text is Python's own standard library, byte by byte. The traces are stretched over a DeepSeek-V2-Lite-sized model
with the tiny one's experts, on 16 H100.
"""

import argparse
import inspect
from pathlib import Path

import numpy as np
import torch

import moesim
from moesim.measure.layer import Weights
from moesim.measure.router import RouterOptions
from moesim.measure.transformer import Trainer, Transformer
from moesim.routing.trace import Trace

MODEL = moesim.Model(layers=2, hidden=64, heads=4, vocab=256, experts=16, top_k=2, expert_width=32, score="sigmoid")
BALANCING = {
    "none": RouterOptions(),
    "aux-loss": RouterOptions(expert_loss=0.02),
    "bias": RouterOptions(bias_rate=0.005),
}
SEQUENCES, LENGTH = 16, 64
RECORDED_SEQUENCES = 1024
CLUSTER = {
    "model": {"base": "deepseek-v2-lite", "experts": MODEL.experts, "top_k": MODEL.top_k, "expert_width": 4224},
    "topology": "h100",
    "gpus": 16,
    "plan": {"global_batch": 256, "ep": 16},
}


def sample(text: torch.Tensor, sequences: int) -> torch.Tensor:
    return text[torch.randint(len(text) - LENGTH, (sequences, 1)) + torch.arange(LENGTH + 1)]


def train_and_record(name: str, text: torch.Tensor, steps: int) -> tuple[float, Trace]:
    torch.manual_seed(0)
    transformer = Transformer(MODEL, Weights(dtype=torch.float32), BALANCING[name])
    trainer = Trainer(transformer, learning_rate=3e-3)
    for _ in range(steps):
        trainer.step([sample(text, SEQUENCES)])
    with torch.no_grad():
        loss = transformer.eval()(sample(text, RECORDED_SEQUENCES))
    ids = torch.stack(loss.ids, 1).numpy().astype(np.int16)
    counts = np.array([[np.bincount(layer.ravel(), minlength=MODEL.experts) for layer in ids.swapaxes(0, 1)]], float)
    lengths = np.full(RECORDED_SEQUENCES, LENGTH)
    return float(loss.language), Trace(name, counts, MODEL.moe_layer_ids, MODEL.top_k, ids, lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, default=Path("traces"), help="the folder for the traces")
    parser.add_argument("--steps", type=int, default=300, help="training steps for each way")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    text = torch.tensor(list("".join(map(inspect.getsource, (argparse, inspect))).encode()))

    print(f"{'balancing':<10}{'loss':>6}{'busiest expert':>16}{'step':>9}{'all-to-all':>12}{'memory':>10}")
    for name in BALANCING:
        loss, trace = train_and_record(name, text, arguments.steps)
        moesim.write_trace(trace, path := arguments.output / f"{name}.npz")
        result = moesim.simulate(moesim.load(CLUSTER | {"routing": {"trace": path, "adapt": True}}))
        busiest = np.mean(trace.counts[0].max(1) / trace.counts[0].mean(1))
        print(
            f"{name:<10}{loss:>6.2f}{busiest:>9.2f} x mean{result.step_time_s:>7.2f} s"
            f"{result.all_to_all_s:>10.2f} s{result.peak_memory_gib:>6.0f} GiB"
        )


if __name__ == "__main__":
    main()
