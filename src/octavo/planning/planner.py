"""Makes a `Plan`, and settles it once a step has been measured."""

from dataclasses import replace
from typing import Any

from octavo.console import log
from octavo.planning.budget import Budget
from octavo.planning.fitting import NoRoomError, fit, plan_of
from octavo.planning.suggestions import find_fixes
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan, format_bytes


def make_plan(options: EngineOptions, config: ModelConfig, device: Device) -> Plan:
    """What does not fit is refused with the shortfall, and with settings that do fit."""
    try:
        return fit(options, config, device)
    except NoRoomError as failure:
        lines = [str(failure)]
        if fixes := find_fixes(options, config, device, failure):
            lines.append("Each of these fits:" if len(fixes) > 1 else "This fits:")
            lines += (f"  {fix}" for fix in fixes)
        else:
            lines.append("No setting was found that fits. Use a smaller model, or more memory.")
        raise OctavoError("\n".join(lines)) from None


def settle(options: EngineOptions, plan: Plan, measured: int | None) -> Plan:
    """The plan with the block count that a back end's measurement leaves room for."""
    if measured is None:
        return plan
    step: dict[str, Any] = {
        "max_num_batched_tokens": plan.max_num_batched_tokens,
        "max_num_seqs": plan.max_num_seqs,
    }
    budget = Budget(
        replace(options, **step), plan.config, plan.device, plan.dtype, plan.kv_format, measured
    )
    length = plan.max_model_len
    # The length is promised by now. To keep it, the share may be exceeded, but not the device.
    blocks = max(budget.blocks(length), budget.asked_blocks() or budget.blocks_for(length))
    usage = max(budget.usages(blocks, length), key=sum)
    device, *shares = budget.limits
    if (excess := device.excess(usage)) > 0:
        del budget.limits[1:]
        most = budget.most_blocks(length)
        fix = "a lower --max-num-batched-tokens or --max-num-seqs"
        if budget.asked_blocks() and most >= budget.blocks_for(length):
            fix = f"--num-gpu-blocks-override {most // len(plan.groups)}"
        elif most and not budget.asked_blocks():
            fix = f"--max-model-len {budget.longest(most)}"
        raise OctavoError(
            f"{options.model} does not fit: a step took {format_bytes(measured)} beside weights "
            f"and cache, which is {format_bytes(excess)} too much for {device.name}. Pass {fix}."
        )
    for share in shares:
        if (excess := share.excess(usage)) > 0:
            log.warning(
                "To hold a sequence of %s tokens, the engine takes %s more than %s.",
                f"{length:,}",
                format_bytes(excess),
                share.name,
            )
    states = plan.states and plan.states._replace(slots=budget.slots(blocks))
    return replace(
        plan,
        blocks=blocks,
        states=states,
        working_bytes=usage.working,
        runtime_bytes=usage.runtime,
        draft=plan.draft and plan_of(budget, blocks, length).draft,
    )
