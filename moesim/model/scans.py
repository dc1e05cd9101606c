"""What the chunked kernels of recurrent mixers move and multiply, counted from fla's and mamba_ssm's Triton code.

A sequence is cut into chunks. Inside a chunk, tokens attend to each other through small matrix products. One kernel
then walks over the chunks in order, and leaves the state at the start of each in HBM for the others to read.
"""

from typing import NamedTuple

from moesim.model.tasks import Scan, ScanRule, Sequences

FLA_CHUNK = 64


class Step(NamedTuple):
    """Kernels, by the bytes that they read and write for each element of tensors of four shapes. A BF16 pass is 2."""

    keys: int = 0
    values: int = 0
    scores: int = 0
    """Of each token against the tokens of its chunk."""
    states: int = 0
    """One for each chunk."""
    launches: int = 1
    walks: bool = False
    """Each chunk waits for the one before."""


class Products(NamedTuple):
    """Matrix products, by the two shapes that they join."""

    scores_by_keys: int
    scores_by_values: int
    keys_by_values: int


class Pass(NamedTuple):
    products: Products
    steps: tuple[Step, ...]


_GDN_WRITES = Step(keys=4, values=4, scores=2)  # what each token erases from the state, and what it adds
_DELTA_STATES = Step(keys=4, values=4, states=2, walks=True)
_DELTA_STATE_GRADIENTS = Step(keys=6, values=6, states=2, walks=True)
_KDA_DECAYS = Step(keys=6)  # one for each channel, summed along the chunk in FP32
_SSD_SCORES = Step(keys=4, scores=4, launches=2)  # with the sums of the decays
_SSD_CHUNK_STATES = Step(keys=2, values=2, states=4)

FORWARD: dict[ScanRule, Pass] = {
    "gdn": Pass(
        Products(3, 2, 3),
        (
            Step(keys=2, scores=2, launches=2),  # the decays' sums, and a triangular inverse for each chunk
            _GDN_WRITES,
            _DELTA_STATES,
            Step(keys=4, values=4, states=2),  # outputs
        ),
    ),
    "kda": Pass(
        Products(3, 2, 3),
        (
            _KDA_DECAYS,
            Step(keys=16, scores=6, launches=2),  # scores and their inverse, on and off the diagonal
            Step(keys=10, values=4, scores=2),  # writes
            _DELTA_STATES,
            Step(keys=6, values=4, scores=2, states=2),  # outputs
        ),
    ),
    "lightning": Pass(Products(1, 1, 2), (Step(2, 2, states=2, walks=True), Step(4, 4, states=2))),
    "ssd": Pass(
        Products(1, 1, 2),
        (
            _SSD_SCORES,
            _SSD_CHUNK_STATES,
            Step(states=6, walks=True),
            Step(keys=2, values=8, scores=4, states=2),  # outputs, before and after their gate
        ),
    ),
}
# No kernel keeps its states, so each backward pass begins by making them again.
BACKWARD: dict[ScanRule, Pass] = {
    "gdn": Pass(
        Products(9, 5, 8),
        (
            _GDN_WRITES,
            _DELTA_STATES,
            Step(keys=4, values=4),  # the values' gradient inside each chunk
            _DELTA_STATE_GRADIENTS,
            Step(keys=10, values=6, states=4),  # of queries, keys and what is erased
            Step(keys=12, values=6, scores=2, launches=5),  # through the inverse, and the sums of partial gradients
        ),
    ),
    "kda": Pass(
        Products(9, 5, 8),
        (
            _KDA_DECAYS,
            Step(keys=14, values=4, scores=2),  # writes
            _DELTA_STATES,
            Step(values=6, scores=6),  # gradients of the scores and values inside each chunk
            _DELTA_STATE_GRADIENTS,
            Step(keys=20, values=10, scores=6, states=4),  # of queries, keys and decays, in FP32
            Step(keys=32, scores=8, launches=2),  # their share inside each chunk
            Step(keys=8, launches=3),  # back through the decays' sums
        ),
    ),
    "lightning": Pass(
        Products(3, 2, 5),
        (
            Step(keys=2, values=2, states=4, walks=True),
            Step(keys=2, values=2, states=4, walks=True),  # the states' gradients
            Step(keys=8, values=4, states=8),  # of queries and keys
            Step(keys=4, values=4, states=4),  # of values
        ),
    ),
    "ssd": Pass(
        Products(3, 3, 5),
        (
            _SSD_SCORES,
            _SSD_CHUNK_STATES,
            Step(states=8, walks=True),
            Step(values=10),  # the gate's gradient
            _SSD_CHUNK_STATES,  # what each chunk adds to the states' gradient
            Step(states=12, walks=True, launches=2),
            Step(keys=2, values=6, scores=4, states=2, launches=3),  # the inputs' gradient
            Step(keys=12, values=4, states=4, launches=4),  # those of B and C through the states
            Step(keys=16, values=4, scores=12, launches=5),  # and through the scores
            Step(values=4, scores=4, launches=6),  # of the decays and time steps
        ),
    ),
}


class ScanShape(NamedTuple):
    """On one GPU. Each head has a state of `key_dim` x `value_dim`."""

    rule: ScanRule
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    chunk: int = FLA_CHUNK

    def kernels(self, sequences: Sequences, backward: bool = False) -> Scan:
        steps = (BACKWARD if backward else FORWARD)[self.rule].steps
        walks = [step for step in steps if step.walks]
        return Scan(
            rule=self.rule,
            bytes=sum(self.step_bytes(step, sequences) for step in steps if not step.walks),
            walk_bytes=sum(self.step_bytes(step, sequences) for step in walks),
            walk_chunks=len(walks) * self._chunks(sequences),
            products=self.products(sequences, backward),
            launches=sum(step.launches for step in steps),
        )

    def products(self, sequences: Sequences, backward: bool = False) -> int:
        """Multiply-adds."""
        counts = (BACKWARD if backward else FORWARD)[self.rule].products
        each_token = (
            counts.scores_by_keys * self.key_heads * self.chunk * self.key_dim
            + counts.scores_by_values * self.heads * self.chunk * self.value_dim
            + counts.keys_by_values * self.heads * self.key_dim * self.value_dim
        )
        return sequences.number * sequences.query_len * each_token

    def step_bytes(self, step: Step, sequences: Sequences) -> int:
        of_keys = self.key_heads * (step.keys * self.key_dim + step.scores * self.chunk)
        each_token = of_keys + self.heads * step.values * self.value_dim
        each_chunk = step.states * self.heads * self.key_dim * self.value_dim
        return sequences.number * (sequences.query_len * each_token + self._chunks(sequences) * each_chunk)

    def _chunks(self, sequences: Sequences) -> int:
        return -(-sequences.query_len // self.chunk)
