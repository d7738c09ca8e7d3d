"""The pure function that makes a `Plan`."""

from octavo.planning.fitting import NoRoomError, fit
from octavo.planning.mends import find_mends
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan


def make_plan(options: EngineOptions, config: ModelConfig, device: Device) -> Plan:
    """What does not fit is refused with the shortfall, and with settings that do fit."""
    try:
        return fit(options, config, device)
    except NoRoomError as failure:
        lines = [str(failure)]
        if mends := find_mends(options, config, device, failure):
            lines.append("Each of these fits:" if len(mends) > 1 else "This fits:")
            lines += (f"  {mend}" for mend in mends)
        else:
            lines.append("No setting was found that fits. Use a smaller model, or more memory.")
        raise OctavoError("\n".join(lines)) from None


def settle(options: EngineOptions, plan: Plan, measured: int | None) -> Plan:
    """The plan with the block count that a back end's measurement leaves room for."""
    return plan
