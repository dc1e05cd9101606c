"""The rules that a plan must meet. Each error prints the numbers that clash and the nearest legal values."""

from math import gcd, lcm

from moesim.base.errors import InputError, divisors, suggest_multiple, suggest_number
from moesim.cost.dispatch import DISPATCHERS
from moesim.hardware.topology import Topology
from moesim.model.architecture import Model
from moesim.model.layers import KINDS
from moesim.model.layers.moe import Moe
from moesim.model.layout import AUTO, COUNT_ENDS, check_layout, is_layout_string, parse_layout, splits_evenly
from moesim.software.frameworks import FRAMEWORKS
from moesim.train.plan.fields import Plan
from moesim.train.plan.rank_order import stride_of
from moesim.train.schedules import SCHEDULES, round_size

MAX_MICRO_BATCHES = 16_384
MAX_CHUNKS = 2**20
MAX_EXPERT_RANKS = 1024
MAX_ROUTES = 2**20
TOO_MANY_MICRO_BATCHES = "micro-batches stay within the limit"
ATTENTION_GENERATIONS = {"flash3": ("hopper",), "flash4": ("hopper", "blackwell")}
# A model without a dense MLP may still name it, as launch presets do.
MODULES_OF_SOME_MODELS = frozenset((*Moe.modules, "mhc")).union(*(kind.modules for kind in KINDS.values())) - {"mlp"}


class IllegalPlan(InputError):
    """`fields` are those of the plan whose change could mend it, the one at fault first.

    `rule` names the broken rule without its numbers, so that errors can be counted. `values` are the members of a
    list that are at fault.
    """

    def __init__(self, message: str, fields: str = "", rule: str = "", values: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.fields, self.rule, self.values = tuple(fields.split()), rule, values


def check_plan(plan: Plan, model: Model, topology: Topology, gpus: int, slots: int = 0) -> None:
    """Raise IllegalPlan unless the completed `plan` can run. `slots` counts a layer's experts with redundant ones."""
    check_degrees(plan, model, gpus, slots)
    _check_batch(plan, gpus)
    _check_stages(plan, model)
    _check_sharding(plan, gpus)
    _check_options(plan, model, topology)
    _check_fine_tuning(plan, model)


def _divides(fields: str, value: int, total: int, what: str, also: int = 0) -> None:
    if total % value:
        field, advice = fields.split()[0], suggest_number(value, divisors(gcd(total, also)))
        message = f"plan.{field} = {value} does not divide {what} ({total}). {advice}"
        raise IllegalPlan(message, fields, f"{field} divides {what}")


def _broken(fields: str, rule: str, remedy: str, values: tuple[str, ...] = ()) -> IllegalPlan:
    return IllegalPlan(f"{rule}. {remedy}", fields, rule, values)


def check_degrees(plan: Plan, model: Model, gpus: int, slots: int = 0) -> None:
    slots = slots or model.experts
    if model.experts:
        _divides("ep", plan.ep, slots, "the experts" if slots == model.experts else "the placement's slots", also=gpus)
        _divides("etp", plan.etp, model.expert_width, "the expert width", also=gpus)
    else:
        fields = "ep" if plan.ep > 1 else "etp"
        if plan.ep * plan.etp > 1:
            raise _broken(fields, "plan.ep and plan.etp need a model with experts", "Set both to 1.")
    for heads in (head_counts := model.head_counts):
        if not heads.copied or plan.tp % heads.number:
            _divides("tp", plan.tp, heads.number, heads.what, also=gpus)
    _divides("pp", plan.pp, gpus, "gpus")
    _divides(
        "tp", plan.tp, gpus // plan.pp, "gpus / pp", also=gcd(*(each.number for each in head_counts if not each.copied))
    )
    _divides("cp", plan.cp, gpus // (plan.pp * plan.tp), "gpus / (pp x tp)")
    _divides("etp", plan.etp, gpus // plan.pp, "gpus / pp", also=model.expert_width)
    _divides("ep", plan.ep, gpus // (plan.pp * plan.etp), "gpus / (pp x etp)", also=slots)
    if plan.ep * plan.etp > MAX_EXPERT_RANKS:
        raise _broken("ep etp", f"plan.ep x etp is over the limit of {MAX_EXPERT_RANKS}", "Lower it.")
    if plan.ep * model.experts > MAX_ROUTES:
        raise _broken("ep", f"plan.ep x experts is over the limit of {MAX_ROUTES:,}", "Lower ep.")
    for heads in head_counts:
        if heads.split_by_cp == "always":
            _divides("cp tp", plan.cp, max(heads.number // plan.tp, 1), f"{heads.what} of a TP rank")
        elif heads.split_by_cp == plan.cp_comm:
            _divides("cp cp_comm", plan.cp, max(heads.number // plan.tp, 1), f"{heads.what} of a TP rank, as a2a needs")
    pieces = lcm(2 * plan.cp if plan.cp > 1 else 1, plan.cp * plan.tp if plan.sequence_parallel else 1)
    if plan.seq_len % pieces:
        raise IllegalPlan(
            f"plan.seq_len = {plan.seq_len} cannot be cut into the {pieces} pieces that tp = {plan.tp} and cp = "
            f"{plan.cp} need. {suggest_multiple(plan.seq_len, pieces)}",
            "seq_len tp cp",
            "tp and cp divide the sequence",
        )
    if model.experts and plan.pp > 1 and not plan.rank_order.endswith("pp"):
        dense, experts = (
            stride_of("pp", plan.rank_order, each(gpus)) for each in (plan.dense_sizes, plan.expert_sizes)
        )
        if dense != experts:
            raise IllegalPlan(
                f"plan.rank_order = {plan.rank_order} puts {dense} GPUs inside pp for attention, but {experts} for "
                "experts, so their pipelines differ. Put pp last, or make both products of the degrees equal.",
                "rank_order",
                "attention and experts share their pipelines",
            )


def _check_batch(plan: Plan, gpus: int) -> None:
    schedule, sequences = plan.pipeline_schedule, plan.micro_batch * plan.dp(gpus)
    least, step = max(schedule.least_rounds * plan.pp, 1), schedule.micro_batch_step(plan.pp)
    if plan.global_batch % sequences:
        raise IllegalPlan(
            f"plan.global_batch = {plan.global_batch} is not a multiple of micro_batch x dp = {plan.micro_batch} x "
            f"{plan.dp(gpus)}. {suggest_multiple(plan.global_batch, sequences * step, sequences * least)}",
            "global_batch micro_batch",
            "micro_batch x dp divides the batch",
        )
    count = plan.micro_batches(gpus)
    uneven = schedule.in_rounds and FRAMEWORKS[plan.framework].runs.uneven_rounds
    found = f"plan.global_batch = {plan.global_batch} gives {count:,} micro-batches (dp = {plan.dp(gpus)})"
    if (count < least or count % step) and not (uneven and count % round_size(count, plan.pp) == 0):
        raise IllegalPlan(
            f"{found}, but {plan.schedule} on pp = {plan.pp} needs at least {least}"
            f"{f' and a multiple of {step}' if step > 1 else ''}. "
            + suggest_multiple(plan.global_batch, sequences * step, sequences * least),
            "global_batch schedule pp",
            "the schedule has the micro-batches it needs",
        )
    if count > MAX_MICRO_BATCHES or count * plan.stages > MAX_CHUNKS:
        raise IllegalPlan(
            f"{found}, over the limit of {min(MAX_MICRO_BATCHES, MAX_CHUNKS // plan.stages):,} for {plan.stages} "
            "stages. global_batch counts sequences, not tokens; lower it, or raise micro_batch.",
            "global_batch micro_batch",
            TOO_MANY_MICRO_BATCHES,
        )


def _check_stages(plan: Plan, model: Model) -> None:
    schedule = plan.pipeline_schedule
    if schedule.vp is None:
        rule = f"plan.schedule: {plan.schedule} needs pp and vp of 2 or more"
        if min(plan.pp, plan.vp) < 2:
            raise _broken("schedule vp", rule, "Or use 1f1b.")
    elif plan.vp != schedule.vp:
        raise IllegalPlan(
            f"plan.vp = {plan.vp}, but {plan.schedule} keeps {schedule.vp} stage(s) on a rank. Set vp to "
            f"{schedule.vp}, or use schedule: interleaved.",
            "vp layout schedule",
            "vp suits the schedule",
        )
    if schedule.mirrored and plan.pp % 2:
        message = f"plan.pp = {plan.pp}, but {plan.schedule} needs an even pp. {suggest_multiple(plan.pp, 2)}"
        raise IllegalPlan(message, "pp layout vp schedule", "even pp")
    cut = f"{plan.stages} stages (pp = {plan.pp}, vp = {plan.vp}, {plan.schedule})"
    if is_layout_string(plan.layout):
        layout = parse_layout(plan.layout)
        if len(layout) != plan.stages:
            raise IllegalPlan(
                f"plan.layout has {len(layout)} stages, but the plan has {cut}. Make them equal, or use layout: auto.",
                "layout vp",
                "the layout has pp x vp stages",
            )
    elif plan.stages > (most := model.layers + 2 + bool(model.mtp_layers)):
        raise IllegalPlan(
            f"plan.pp: {cut} are more than {model.layers} layers, the embedding and the loss can fill. "
            f"Use at most {most} stages.",
            "pp layout vp schedule",
            "no stage is empty",
        )
    elif (name := plan.layout.strip().lower()) != AUTO and not splits_evenly(model, plan.stages, name):
        ends, units = (", the embedding and the loss", model.layers + 2) if name == COUNT_ENDS else ("", model.layers)
        raise IllegalPlan(
            f"plan.layout: {model.layers} layers{ends} do not split evenly into {cut}. Use "
            f"layout: auto, or change the stages. {suggest_number(plan.stages, divisors(units))}",
            "layout vp",
            "layers split evenly",
        )


def check_written_layout(plan: Plan, model: Model) -> None:
    """Before anything follows from it."""
    if is_layout_string(plan.layout):
        try:
            check_layout(parse_layout(plan.layout), model)
        except InputError as error:
            raise IllegalPlan(str(error), "layout", "the layout holds the model") from None


def _check_sharding(plan: Plan, gpus: int) -> None:
    if (plan.zero == 3 and not plan.fsdp) or (plan.fsdp and plan.zero < 2):
        rule = "plan.fsdp is ZeRO stage 3, or 2 if it keeps the weights gathered"
        raise _broken("fsdp zero", rule, "Set only one of zero and fsdp.")
    if plan.fsdp:
        _divides("fsdp", plan.fsdp, plan.dp(gpus) * plan.cp, "dp x cp")
    elif not plan.fsdp_reshard:
        raise _broken("fsdp_reshard fsdp", "plan.fsdp_reshard needs FSDP", "Set fsdp, or leave it out.")


def _check_options(plan: Plan, model: Model, topology: Topology) -> None:
    if plan.precision != "bf16":
        if not topology.fp8_tflops:
            raise _broken("precision", f"plan.precision: {topology.name} has no FP8", "Use bf16.")
        lacks_mxfp8 = plan.precision == "mxfp8" and topology.generation not in ("blackwell", "cdna4")
        if lacks_mxfp8:
            raise _broken("precision", "plan.precision: mxfp8 needs Blackwell or CDNA 4", "Use fp8 or fp8-blockwise.")
    if (generations := ATTENTION_GENERATIONS.get(plan.attention_kernel)) and topology.generation not in generations:
        rule = f"plan.attention_kernel: {plan.attention_kernel} needs {' or '.join(map(str.title, generations))} GPUs"
        raise _broken("attention_kernel", rule, "Use flash2, or leave it out.")
    if plan.tp > 1 and not plan.sequence_parallel and (model.experts or plan.tp_overlap):
        rule = "plan.sequence_parallel must be on for TP with experts or with tp_overlap"
        raise _broken("sequence_parallel tp_overlap", rule, "Set it to true.")
    if plan.a2a_overlap and not plan.pipeline_schedule.pairs:
        remedy = f"Use {', '.join(name for name, each in SCHEDULES.items() if each.pairs)}, or turn it off."
        raise _broken("a2a_overlap schedule", "plan.a2a_overlap needs a schedule that pairs chunks", remedy)
    if plan.shared_expert_overlap:
        rule = "plan.shared_expert_overlap needs shared experts"
        if not model.shared_experts:
            raise _broken("shared_expert_overlap", rule, "Turn it off.")
        rule = "plan.shared_expert_overlap and a2a_overlap exclude each other"
        if plan.a2a_overlap:
            raise _broken("shared_expert_overlap a2a_overlap", rule, "Keep one.")
    dispatcher = DISPATCHERS[plan.dispatcher]
    if dispatcher.needs_nvlink and not topology.has_nvlink:
        raise _broken("dispatcher", f"plan.dispatcher: {plan.dispatcher} needs NVLink", "Use alltoall.")
    if topology.needs_proxy and not dispatcher.crosses_by_proxy and plan.ep * plan.etp > topology.gpus_per_domain:
        rule = f"plan.dispatcher: {plan.dispatcher} needs InfiniBand or RoCE between NVLink domains"
        raise _broken("dispatcher ep", rule, "Use alltoall, or keep ep x etp inside one domain.")
    if plan.dispatcher_sms:
        rule = "plan.dispatcher_sms applies to deepep and hybridep only"
        if not dispatcher.sms:
            raise _broken("dispatcher_sms", rule, "Leave it out.")
        rule, most = "plan.dispatcher_sms takes more than half of the GPU", topology.sms // 2
        if plan.dispatcher_sms > most:
            raise _broken("dispatcher_sms", rule, f"Use 1 to {most}.")
    for field in ("recompute", "cuda_graphs"):
        if lacking := tuple(sorted(modules_lacking(model).intersection(getattr(plan, field)))):
            raise _broken(field, f"plan.{field} names {lacking[0]}, which the model lacks", "Leave it out.", lacking)
    if not model.experts and (plan.a2a_overlap or plan.dispatcher != "alltoall"):
        rule = "plan.dispatcher and plan.a2a_overlap need a model with experts"
        raise _broken("dispatcher a2a_overlap", rule, "Leave them out.")


def _check_fine_tuning(plan: Plan, model: Model) -> None:
    if plan.lora_rank:
        if plan.lora_targets == "attention" and not any(part.attends for part in model.used_parts):
            raise _broken("lora_targets", "plan.lora_targets: the model has no softmax attention", "Use all-linear.")
        if plan.base_weights == "mxfp4" and not model.experts:
            raise _broken("base_weights", "plan.base_weights: mxfp4 covers routed experts only", "Use int4.")
    if "parameters" in plan.offload:
        if not plan.gathers_every_micro_batch:
            rule = "plan.offload: parameters needs ZeRO stage 3 with fsdp_reshard"
            raise _broken("offload zero fsdp_reshard", rule, "Set zero to 3, or offload the optimizer alone.")
        if plan.offload_share < 1:
            rule = "plan.offload: parameters takes the whole optimizer along"
            raise _broken("offload_share offload", rule, "Leave offload_share out.")
    if plan.host_share and plan.optimizer == "muon":
        raise _broken("offload optimizer", "plan.optimizer: muon runs on the GPU", "Use adam, or do not offload it.")
    if plan.mean_document_len and plan.document_lens:
        rule = "plan.mean_document_len and document_lens both describe the documents"
        raise _broken("mean_document_len document_lens", rule, "Keep one.")
    if 0 < plan.mean_document_len < 1:
        raise _broken("mean_document_len", "plan.mean_document_len is under one token", "Give it in tokens.")


def modules_lacking(model: Model) -> set[str]:
    """Of those that `recompute` and `cuda_graphs` can name."""
    return set(MODULES_OF_SOME_MODELS - model.modules)
