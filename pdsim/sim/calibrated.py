"""What a calibrated profile adds to a run: measured transports, and a range to stay within."""

from msgspec.structs import asdict, replace

from pdsim.core.errors import InputError
from pdsim.scenario.calibration import Calibration
from pdsim.scenario.deployment import Deployment

_WORDING = {
    "prefill_tokens": "a prefill of {:,} new tokens",
    "prefill_context": "a prompt of {:,} tokens",
    "decode_batch_size": "a decode batch of {:,} requests",
    "decode_context": "a decode batch with {:,} tokens of context",
}


def over_transport(deployment: Deployment, transport: str) -> Deployment:
    hardware, scenario = deployment.hardware, deployment.scenario
    if transport not in hardware.transports:
        timed = f", only of {', '.join(hardware.transports)}" if hardware.transports else ""
        raise InputError(
            f"{hardware.name} has no timings of {transport}{timed}; for real processes add "
            "--backend cpu or --backend gpu, or time transports with `pdsim calibrate`"
        )
    link = replace(scenario.link, **asdict(hardware.transports[transport]))
    return replace(deployment, scenario=replace(scenario, link=link))


class ReachWatch:
    """Keeps the largest batches that a cost model was asked about."""

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._largest = dict.fromkeys(_WORDING, 0)

    def see(self, name: str, value: int) -> None:
        if value > self._largest[name]:
            self._largest[name] = value

    def notes(self, tp_size: int) -> list[str]:
        reach = asdict(self._calibration.reach)
        beyond = [
            f"{_WORDING[name].format(value)}, against {reach[name]:,} measured"
            for name, value in self._largest.items()
            if value > reach[name]
        ]
        if tp_size != self._calibration.tp_size:
            beyond.append(f"tp_size {tp_size}, against {self._calibration.tp_size} measured")
        return [f"outside the calibrated range, so extrapolated: {each}" for each in beyond]
