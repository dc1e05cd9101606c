"""The kinds of replica that a scenario leaves open. Each is checked as a service of one replica in each pool."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Any

from moesim.base.errors import InputError, divisors
from moesim.results.serving.confidence import unmeasured_of
from moesim.scenario.serving import ServingScenario
from moesim.search.serving.demand import Demand
from moesim.search.serving.launchable import objections
from moesim.search.serving.preference import doubt_of
from moesim.search.serving.prices import PriceBook
from moesim.search.serving.steady import Steady
from moesim.serve.experts import BALANCER
from moesim.serve.fields import PREFILL_FIELDS, Workload
from moesim.serve.pools import ALL_TO_ALLS, Pool, decoding_gpus, splits_heads
from moesim.serve.service import Service, check_answers
from moesim.software.engines import ENGINES

Fields = dict[str, Any]
"""Of `serve`."""
WIDEST_STAGE = 384
WIDEST_TP = 16
STEP_TOKENS = (512, 1024, 2048, 4096, 8192, 16_384)
FIRST_STEP_TOKENS = 4096
DRAFTS = (0, 1, 2, 3)
LEAST_REDUNDANT = 16  # a few copies of the hottest experts win little
OVERLAP = {"two_batch_overlap": True}
TOO_LARGE = "it does not fit in memory"


@dataclass(frozen=True, eq=False)
class Design:
    """A deployment, but for the number of replicas in each pool."""

    fields: Fields
    last: Steady
    """The pool that decodes, or the only one."""
    prefill: Steady | None
    service: Service

    @cached_property
    def doubt(self) -> float:
        return doubt_of(self.service, unmeasured_of(self.service))

    @property
    def layout(self) -> Hashable:
        """Plans that are listed differ in it."""
        return self.last.pool.degrees, self.prefill and self.prefill.gpus


class Space:
    def __init__(self, scenario: ServingScenario, demand: Demand, any_framework: bool) -> None:
        self.scenario, self.demand, self.any_framework = scenario, demand, any_framework
        self.serve, self.model, self.gpus = scenario.serve, scenario.model, scenario.gpus
        self.engine = ENGINES[self.serve.engine]
        is_open = "placement" not in scenario.document and scenario.placement == "contiguous"
        self.balances = is_open and bool(self.model.experts) and scenario.routing.policy != "balanced"
        self.rejected: Counter[str] = Counter()
        check_answers(self.serve, demand.requests)
        input_len, output_len = round(demand.input_len), ceil(demand.output_len)
        usual = Workload(input_len=input_len, output_len=output_len, requests=1, warmed_up=scenario.workload.warmed_up)
        self._setup = replace(scenario, workload=usual, topology=scenario.topology.model_copy(update={"slow": ()}))
        self._book = PriceBook(self.gpus)
        self._designs: dict[Hashable, Design | None] = {}
        self._distinct: dict[Hashable, Design] = {}
        self._steady: dict[Hashable, Steady] = {}

    @property
    def considered(self) -> int:
        return len(self._distinct) + self.rejected.total()

    def design(self, fields: Fields) -> Design | None:
        """None if it is illegal, cannot be launched or does not fit. What the user set overrules `fields`."""
        fields = {name: value for name, value in fields.items() if name == "phase" or getattr(self.serve, name) is None}
        if (key := frozenset(fields.items())) not in self._designs:
            try:
                self._designs[key] = self._checked(fields)
            except InputError as error:
                self._designs[key] = None
                self.rejected[str(error).rstrip(".")] += 1
        return self._designs[key]

    def _checked(self, fields: Fields) -> Design:
        serve = self.serve.model_copy(update=fields)
        gpus = (serve.tp or 1) * (serve.dp or 1) * (serve.pp or 1)
        prefill_gpus = (serve.prefill_tp or 0) * (serve.prefill_dp or 0)
        single: Fields = {"replicas": 1, "prefill_replicas": 1, "prefill_gpus": prefill_gpus}
        if serve.phase != "both" or not prefill_gpus:
            single, prefill_gpus = single | dict.fromkeys((*PREFILL_FIELDS, "prefill_gpus")), 0
        setup = replace(self._setup, gpus=gpus + prefill_gpus, serve=serve.model_copy(update=single))
        if self.balances and max(serve.ep or 1, (serve.prefill_ep or 1) if prefill_gpus else 1) > 1:
            setup = replace(setup, placement=BALANCER)
        service = Service(setup if prefill_gpus else replace(setup, prefill_placement=None))
        if self.serve.dispatcher not in (None, service.decode_pool.dispatcher):  # one GPU takes any, and uses none
            raise InputError(f"serve.dispatcher: {serve.dispatcher} needs several GPUs")
        if not self.any_framework and (reasons := objections(service)):
            raise InputError(f"{serve.engine} cannot launch it: {reasons[0]}")
        *first, last = (self._steady_of(service, pool) for pool in service.pools)
        design = Design(fields, last, first[0] if first else None, service)
        return self._distinct.setdefault((design.last, design.prefill), design)

    def _steady_of(self, service: Service, pool: Pool) -> Steady:
        placement = service.placement_of(pool)
        key = (
            replace(pool, first_gpu=0),
            service.drafts,
            service.usable_bytes,
            isinstance(placement, str) and placement,
        )
        if key not in self._steady:
            memory, demand = service.memory(pool), self.demand
            longest = demand.longest_input if pool.role == "prefill" else demand.longest
            if memory.kv_cache_bytes < memory.kv.bytes_of(longest + self.engine.page_tokens):
                raise InputError(TOO_LARGE)
            self._steady[key] = Steady(self._book.costs(service, pool), service.rules(pool), demand)
        return self._steady[key]

    def sizes(self, prefix: str = "") -> list[int]:
        """Of one pipeline stage of a replica."""
        serve, node = self.serve, self.scenario.topology.gpus_per_node
        tp, dp, ep, replicas = (getattr(serve, prefix + name) for name in ("tp", "dp", "ep", "replicas"))
        own = serve.prefill_gpus if prefix else decoding_gpus(serve, self.gpus)
        most = (own or self.gpus - 1) // (replicas or 1) // (1 if prefix else serve.pp or 1)
        if tp and dp:
            return [tp * dp] if tp * dp <= most else []
        usual = {2**power for power in range(WIDEST_STAGE.bit_length())}
        usual |= {size for size in (3 * node, 6 * node, 12 * node, *divisors(most)) if size % node == 0}
        asked = {most} if replicas else set()
        asked |= {each * 2**power for each in (tp, dp, ep, not prefix and serve.etp) if each for power in range(5)}
        widest = min(WIDEST_STAGE, self.model.experts or WIDEST_TP)
        return sorted(size for size in {size for size in usual if size <= widest} | asked if size <= most)

    def layouts(self, size: int, prefix: str = "") -> Iterator[Fields]:
        """Attention's degrees, with experts that are all spread or, within a node, all split."""
        tp, dp, ep = (getattr(self.serve, prefix + name) for name in ("tp", "dp", "ep"))
        etp, topology = None if prefix else self.serve.etp, self.scenario.topology
        for own_tp in divisors(size):
            if tp or dp:
                if own_tp != (tp or own_tp) or size != own_tp * (dp or size // own_tp):
                    continue
            elif not self._is_usual(own_tp, size):
                continue
            spreads = [size, 1] if own_tp == size or size <= topology.gpus_per_node else [size]
            if ep or etp or not self.model.experts:
                spreads = [ep or (max(size // etp, 1) if etp else 1)]
            for own_ep in dict.fromkeys(spreads):
                yield {"tp": own_tp, "dp": size // own_tp, "ep": own_ep}

    def _is_usual(self, tp: int, size: int) -> bool:
        """Beside DP attention, which needs experts, TP stays within a node."""
        has_room = tp == size or (tp <= self.scenario.topology.gpus_per_node and bool(self.model.experts))
        return has_room and tp <= WIDEST_TP and splits_heads(self.model, tp)

    def starts(self, role: str) -> Iterator[Design]:
        """Each layout with each dispatcher, for one pool of that role. `neighbours` tunes the rest."""
        usual: Fields = {"phase": role, "draft_tokens": min(self.model.mtp_layers, 1) if role != "prefill" else 0}
        if role != "decode":
            usual["max_step_tokens"] = FIRST_STEP_TOKENS
        for size in self.sizes():
            for layout in self.layouts(size):
                for dispatcher in self._dispatchers(layout):
                    fields = usual | layout | dispatcher
                    lean = {"draft_tokens": 0} | ({} if role == "decode" else {"max_step_tokens": STEP_TOKENS[0]})
                    if design := self.design(fields) or self.design(fields | lean):
                        yield design
                        if overlapped := self._may_overlap(design) and self.design(design.fields | OVERLAP):
                            yield overlapped

    def _dispatchers(self, layout: Fields) -> list[Fields]:
        if self.serve.dispatcher or not self.model.experts or layout["dp"] == 1 or layout["ep"] == 1:
            return [{}]
        return [{"dispatcher": name} for name in self.engine.dispatchers]

    def _may_overlap(self, design: Design) -> bool:
        is_open = self.serve.two_batch_overlap is None and self.engine.two_batch_overlap
        return is_open and design.last.pool.dispatcher in ALL_TO_ALLS

    def with_prefill(self, design: Design, layout: Fields) -> Design | None:
        fields = design.fields | {f"prefill_{name}": value for name, value in layout.items()} | {"phase": "both"}
        for step_tokens in (design.fields.get("prefill_max_step_tokens", FIRST_STEP_TOKENS), STEP_TOKENS[0]):
            if found := self.design(fields | {"prefill_max_step_tokens": step_tokens}):
                return found
        return None

    def neighbours(self, design: Design) -> Iterator[Design]:
        """Those that differ in one choice."""
        pool, changes = design.last.pool, []
        if self.model.mtp_layers and pool.role != "prefill":
            changes += [{"draft_tokens": drafts} for drafts in DRAFTS]
        if pool.role != "decode" or design.prefill:
            name = "prefill_max_step_tokens" if design.prefill else "max_step_tokens"
            changes += [{name: step_tokens} for step_tokens in STEP_TOKENS]
        if self._may_overlap(design):
            changes.append({"two_batch_overlap": not pool.two_batch_overlap})
        if pool.ep > 1 and design.service.placement_of(pool) == BALANCER:
            least = -self.model.experts % pool.ep
            changes += [{"redundant_experts": least + more} for more in (0, pool.ep * -(-LEAST_REDUNDANT // pool.ep))]
        found = [self.design(design.fields | change) for change in changes]
        if design.prefill:
            found += [self.with_prefill(design, each) for each in self.layouts(design.prefill.gpus, "prefill_")]
        return filter(None, found)
