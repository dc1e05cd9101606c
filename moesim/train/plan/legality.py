"""The rules that a plan must meet. Each refusal prints the numbers that clash and the nearest legal values."""

from math import gcd, lcm

from moesim.base.errors import InputError, divisors, suggest_multiple, suggest_number
from moesim.hardware.topology import Topology
from moesim.model.architecture import Model
from moesim.model.layout import COUNT_ENDS, check_layout, is_layout_string, parse_layout
from moesim.train.plan.fields import PAIRING_SCHEDULES, TWO_STAGE_SCHEDULES, Plan, round_size

MAX_MICRO_BATCHES = 16_384
MAX_CHUNKS = 2**20
MAX_EXPERT_RANKS = 1024
MAX_ROUTES = 2**20
MOE_MODULES = ("moe", "moe_act", "moe_router", "moe_preprocess", "shared_experts")


class IllegalPlan(InputError):
    """`rule` names the broken rule without its numbers, so that refusals can be counted."""

    def __init__(self, message: str, rule: str = "") -> None:
        super().__init__(message)
        self.rule = rule


def check_plan(plan: Plan, model: Model, topology: Topology, gpus: int, slots: int = 0) -> None:
    """Raise IllegalPlan unless the completed `plan` can run. `slots` counts a layer's experts with redundant ones."""
    check_degrees(plan, model, gpus, slots)
    _check_batch(plan, gpus)
    _check_stages(plan, model)
    _check_sharding(plan, gpus)
    _check_options(plan, model, topology)


def _divides(field: str, value: int, total: int, what: str, also: int = 0) -> None:
    if total % value:
        advice = suggest_number(value, divisors(gcd(total, also)))
        raise IllegalPlan(
            f"plan.{field} = {value} does not divide {what} ({total}). {advice}", f"{field} divides {what}"
        )


def _refuse_if(broken: object, message: str) -> None:
    if broken:
        raise IllegalPlan(message, message.split(". ")[0])


def check_degrees(plan: Plan, model: Model, gpus: int, slots: int = 0) -> None:
    slots = slots or model.experts
    if model.experts:
        _divides("ep", plan.ep, slots, "the experts" if slots == model.experts else "the placement's slots", also=gpus)
        _divides("etp", plan.etp, model.expert_width, "the expert width", also=gpus)
    else:
        _refuse_if(plan.ep * plan.etp > 1, "plan.ep and plan.etp need a model with experts. Set both to 1.")
    _divides("tp", plan.tp, model.heads, "the attention heads", also=gpus)
    if plan.tp % model.key_heads:
        _divides("tp", plan.tp, model.key_heads, "the key-value heads", also=gpus)
    _divides("pp", plan.pp, gpus, "gpus")
    _divides("tp", plan.tp, gpus // plan.pp, "gpus / pp", also=model.heads)
    _divides("cp", plan.cp, gpus // (plan.pp * plan.tp), "gpus / (pp x tp)")
    _divides("etp", plan.etp, gpus // plan.pp, "gpus / pp", also=model.expert_width)
    _divides("ep", plan.ep, gpus // (plan.pp * plan.etp), "gpus / (pp x etp)", also=slots)
    _refuse_if(
        plan.ep * plan.etp > MAX_EXPERT_RANKS, f"plan.ep x etp is over the limit of {MAX_EXPERT_RANKS}. Lower it."
    )
    _refuse_if(
        plan.ep * model.experts > MAX_ROUTES, f"plan.ep x experts is over the limit of {MAX_ROUTES:,}. Lower ep."
    )
    if plan.cp_comm == "a2a":
        _divides("cp", plan.cp, max(model.key_heads // plan.tp, 1), "the key-value heads of a TP rank, as a2a needs")
    pieces = lcm(2 * plan.cp if plan.cp > 1 else 1, plan.cp * plan.tp if plan.sequence_parallel else 1)
    if plan.seq_len % pieces:
        raise IllegalPlan(
            f"plan.seq_len = {plan.seq_len} cannot be cut into the {pieces} pieces that tp = {plan.tp} and cp = "
            f"{plan.cp} need. {suggest_multiple(plan.seq_len, pieces)}",
            "tp and cp divide the sequence",
        )


def _check_batch(plan: Plan, gpus: int) -> None:
    sequences = plan.micro_batch * plan.dp(gpus)
    least, step = {
        "interleaved": (plan.pp, plan.pp),
        "dualpipe": (2 * plan.pp, 2),
        "dualpipev": (2 * plan.pp, 1),
    }.get(plan.schedule, (1, 1))
    advice = suggest_multiple(plan.global_batch, sequences * step, sequences * least)
    if plan.global_batch % sequences:
        raise IllegalPlan(
            f"plan.global_batch = {plan.global_batch} is not a multiple of micro_batch x dp = {plan.micro_batch} x "
            f"{plan.dp(gpus)}. {advice}",
            "micro_batch x dp divides the batch",
        )
    count = plan.micro_batches(gpus)
    if (
        plan.schedule == "interleaved"
        and plan.framework in ("torchtitan", "automodel")
        and not count % round_size(count, plan.pp)
    ):
        least = step = 1  # PyTorch takes any count that splits into equal rounds
    found = f"plan.global_batch = {plan.global_batch} gives {count:,} micro-batches (dp = {plan.dp(gpus)})"
    if count < least or count % step:
        raise IllegalPlan(
            f"{found}, but {plan.schedule} on pp = {plan.pp} needs at least {least}"
            f"{f' and a multiple of {step}' if step > 1 else ''}. {advice}",
            "the schedule has the micro-batches it needs",
        )
    if count > MAX_MICRO_BATCHES or count * plan.stages > MAX_CHUNKS:
        raise IllegalPlan(
            f"{found}, over the limit of {min(MAX_MICRO_BATCHES, MAX_CHUNKS // plan.stages):,} for {plan.stages} "
            "stages. global_batch counts sequences, not tokens; lower it, or raise micro_batch.",
            "micro-batches stay within the limit",
        )


def _check_stages(plan: Plan, model: Model) -> None:
    if plan.schedule == "interleaved":
        _refuse_if(min(plan.pp, plan.vp) < 2, "plan.schedule: interleaved needs pp and vp of 2 or more. Or use 1f1b.")
    elif plan.vp != (needed := 2 if plan.schedule in TWO_STAGE_SCHEDULES else 1):
        raise IllegalPlan(
            f"plan.vp = {plan.vp}, but {plan.schedule} keeps {needed} stage(s) on a rank. Set vp to {needed}, or use "
            "schedule: interleaved.",
            "vp suits the schedule",
        )
    if plan.schedule == "dualpipe" and plan.pp % 2:
        raise IllegalPlan(
            f"plan.pp = {plan.pp}, but dualpipe needs an even pp. {suggest_multiple(plan.pp, 2)}", "even pp"
        )
    cut = f"{plan.stages} stages (pp = {plan.pp}, vp = {plan.vp}, {plan.schedule})"
    if is_layout_string(plan.layout):
        layout = parse_layout(plan.layout)
        check_layout(layout, model)
        if len(layout) != plan.stages:
            raise IllegalPlan(
                f"plan.layout has {len(layout)} stages, but the plan has {cut}. Make them equal, or use layout: auto.",
                "the layout has pp x vp stages",
            )
    elif plan.stages > (most := model.layers + 2 + bool(model.mtp_layers)):
        raise IllegalPlan(
            f"plan.pp: {cut} are more than {model.layers} layers, the embedding and the loss can fill. "
            f"Use at most {most} stages.",
            "no stage is empty",
        )
    elif plan.layout.strip().lower() == COUNT_ENDS and (model.layers + 2) % plan.stages:
        raise IllegalPlan(
            f"plan.layout: {model.layers} layers, the embedding and the loss do not split evenly into {cut}. Use "
            f"layout: auto, or change the stages. {suggest_number(plan.stages, divisors(model.layers + 2))}",
            "layers split evenly",
        )


def _check_sharding(plan: Plan, gpus: int) -> None:
    _refuse_if((plan.zero == 3) != (plan.fsdp > 0), "plan.fsdp is ZeRO stage 3. Set only one of zero and fsdp.")
    if plan.fsdp:
        _divides("fsdp", plan.fsdp, plan.dp(gpus) * plan.cp, "dp x cp")
    else:
        _refuse_if(not plan.fsdp_reshard, "plan.fsdp_reshard needs FSDP. Set fsdp, or leave it out.")


def _check_options(plan: Plan, model: Model, topology: Topology) -> None:
    if plan.precision != "bf16":
        _refuse_if(not topology.fp8_tflops, f"plan.precision: {topology.name} has no FP8. Use bf16.")
        _refuse_if(
            plan.precision == "mxfp8" and topology.generation != "blackwell",
            "plan.precision: mxfp8 needs Blackwell. Use fp8 or fp8-blockwise.",
        )
    _refuse_if(
        plan.tp > 1 and not plan.sequence_parallel and (model.experts or plan.tp_overlap),
        "plan.sequence_parallel must be on for TP with experts or with tp_overlap. Set it to true.",
    )
    _refuse_if(
        plan.a2a_overlap and plan.schedule not in PAIRING_SCHEDULES,
        f"plan.a2a_overlap needs a schedule that pairs chunks. Use {', '.join(PAIRING_SCHEDULES)}, or turn it off.",
    )
    if plan.shared_expert_overlap:
        _refuse_if(not model.shared_experts, "plan.shared_expert_overlap needs shared experts. Turn it off.")
        _refuse_if(plan.a2a_overlap, "plan.shared_expert_overlap and a2a_overlap exclude each other. Keep one.")
    if plan.dispatcher_sms:
        _refuse_if(
            plan.dispatcher not in ("deepep", "hybridep"),
            "plan.dispatcher_sms applies to deepep and hybridep only. Leave it out.",
        )
        _refuse_if(
            plan.dispatcher_sms > topology.sms // 2,
            f"plan.dispatcher_sms takes more than half of the GPU. Use 1 to {topology.sms // 2}.",
        )
    for module in sorted(modules_lacking(model) & {*plan.recompute, *plan.cuda_graphs}):
        _refuse_if(True, f"plan.recompute or cuda_graphs names {module}, which the model lacks. Leave it out.")
    _refuse_if(
        not model.experts and (plan.a2a_overlap or plan.dispatcher != "alltoall"),
        "plan.dispatcher and plan.a2a_overlap need a model with experts. Leave them out.",
    )


def modules_lacking(model: Model) -> set[str]:
    """Of those that `recompute` and `cuda_graphs` can name."""
    return (set() if model.experts else set(MOE_MODULES)) | (set() if model.kv_lora_rank else {"mla_up_proj"})
