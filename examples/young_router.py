"""Trains tiny MoEs from random weights, and prints how skewed their routers are as they age.

    python examples/young_router.py

Each figure is the `lasting_skew` at which `routing: young` has the same spread of expert loads, so 1 is its default.
The text is Python's own standard library, byte by byte.
"""

import argparse
import inspect

import numpy as np
import torch

import moesim
from moesim.measure.layer import Weights
from moesim.measure.router import RouterOptions
from moesim.measure.transformer import Trainer, Transformer
from moesim.routing.demand import young_rates
from moesim.routing.spec import Routing

ROUTERS = {
    "8 experts, loss 0.01": ({"experts": 8, "top_k": 2}, RouterOptions(expert_loss=0.01)),
    "8 experts, loss 0.001": ({"experts": 8, "top_k": 2}, RouterOptions(expert_loss=0.001)),
    "64 experts, loss 0.001": ({"experts": 64, "top_k": 6}, RouterOptions(expert_loss=0.001)),
    "64 experts, bias 0.001": ({"experts": 64, "top_k": 6, "score": "sigmoid"}, RouterOptions(bias_rate=0.001)),
    "128 experts, loss 0.001": ({"experts": 128, "top_k": 8}, RouterOptions(expert_loss=0.001)),
}
AGES = (0, 10, 30, 100, 200, 300)
SEQUENCES, RECORDED_SEQUENCES, LENGTH = 8, 64, 64


def lasting_skew(model: moesim.Model, ids: list[torch.Tensor]) -> float:
    loads = np.array([np.bincount(layer.numpy().ravel(), minlength=model.experts) for layer in ids])
    skews = np.linspace(0, 10, 201)
    young = np.array([young_rates(model, Routing(policy="young", lasting_skew=skew)) for skew in skews])
    return float(np.interp(np.mean(loads.std(1) / loads.mean(1)), young.std(1) / young.mean(1), skews))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=AGES[-1], help="training steps for each router")
    ages = [age for age in AGES if age <= parser.parse_args().steps]
    text = torch.tensor(list("".join(map(inspect.getsource, (argparse, inspect))).encode()))
    windows = text.unfold(0, LENGTH + 1, 1)

    print(f"{'step':<24}" + "".join(f"{age:>6}" for age in ages))
    for name, (shape, options) in ROUTERS.items():
        torch.manual_seed(0)
        model = moesim.Model(layers=4, hidden=64, heads=4, vocab=256, expert_width=16, **shape)
        transformer = Transformer(model, Weights(dtype=torch.float32), options)
        trainer, skews = Trainer(transformer, learning_rate=1e-3), []
        for step in range(max(ages, default=0) + 1):
            if step in ages:
                with torch.no_grad():
                    loss = transformer.eval()(windows[torch.randint(len(windows), (RECORDED_SEQUENCES,))])
                skews.append(lasting_skew(model, loss.ids))
                transformer.train()
            trainer.step([windows[torch.randint(len(windows), (SEQUENCES,))]])
        print(f"{name:<24}" + "".join(f"{skew:>6.1f}" for skew in skews), flush=True)


if __name__ == "__main__":
    main()
