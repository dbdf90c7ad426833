"""The signs that a fit should not be trusted."""

from msgspec.structs import replace

from pdsim.scenario.hardware import Hardware
from pdsim.study.calibrate.fit import MOST_OF_A_PEAK
from pdsim.study.calibrate.terms import shares_of_peaks

_POOR_MEDIAN_PERCENT, _POOR_WORST_PERCENT = 10, 25
_JUDGED = ("prefill", "decode", "served")


def with_warnings(profile: Hardware, has_datasheet: bool) -> Hardware:
    assert profile.calibration
    warnings = [
        f"the fit puts {term} at {share:.0%} of the hardware's peak, or would go beyond; check "
        "that the scenario has the model, precision, tp_size and hardware that gave the timings"
        for term, share in shares_of_peaks(profile).items()
        if has_datasheet and share > MOST_OF_A_PEAK
    ]
    warnings += [
        f"the {name} fit is off by {fit.median_percent:.0f}% in the median and "
        f"{fit.worst_percent:.0f}% at worst, so predictions will be too; was the machine busy, "
        "or a first pass timed?"
        for name, fit in profile.calibration.residuals.items()
        if name in _JUDGED
        and (fit.median_percent > _POOR_MEDIAN_PERCENT or fit.worst_percent > _POOR_WORST_PERCENT)
    ]
    return replace(profile, calibration=replace(profile.calibration, warnings=tuple(warnings)))
