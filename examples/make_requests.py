"""Prints requests.csv, a synthetic chat trace: python examples/make_requests.py > examples/requests.csv"""

import numpy as np

REQUESTS, RATE_PER_S = 1500, 12
GAP_SHAPE = 0.6  # of a gamma distribution: 1 is Poisson, and less is burstier
SIGMA = 0.7  # of the lengths' logarithms

random = np.random.default_rng(0)
arrivals_s = random.gamma(GAP_SHAPE, size=REQUESTS).cumsum()
arrivals_s *= REQUESTS / RATE_PER_S / arrivals_s[-1]
input_lens, output_lens = (mean * random.lognormal(-(SIGMA**2) / 2, SIGMA, REQUESTS) for mean in (2000, 400))

print("arrival_s,input_len,output_len")
for arrival_s, input_len, output_len in zip(arrivals_s - arrivals_s[0], input_lens, output_lens, strict=True):
    print(f"{arrival_s:.3f},{input_len:.0f},{output_len:.0f}")
