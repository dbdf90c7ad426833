"""A calibrated profile, for the terminal."""

from pathlib import Path

from pdsim.report.text import printable, table
from pdsim.scenario.hardware import Hardware
from pdsim.study.calibrate.terms import (
    ATTENTION,
    HOST,
    HTTP,
    KV,
    MATMUL,
    NARROW_BATCHES,
    REQUESTS,
    SMALL_KERNELS,
    WEIGHTS,
    engine_in,
    shares_of_peaks,
)

_ARITHMETIC, _READING = (MATMUL, ATTENTION), (WEIGHTS, KV)


def render_profile(hardware: Hardware, file: Path) -> str:
    assert hardware.calibration
    calibration, overhead = hardware.calibration, hardware.overhead
    reach, shares = calibration.reach, shares_of_peaks(hardware)
    terms = [(name, f"{hardware.bf16_tflops * shares[name]:.4g} TFLOP/s") for name in _ARITHMETIC]
    terms += [(name, f"{hardware.memory_gb_per_s * shares[name]:.4g} GB/s") for name in _READING]
    if hardware.engine:
        terms += _engine_terms(hardware)
    else:
        small = f"{overhead.layer_us:.4g} us a layer, {overhead.request_us:.4g} a request"
        host = f"{overhead.tick_us:.4g} us an iteration, {overhead.launch_us:.4g} a launch"
        terms += [(SMALL_KERNELS, small), ("host", host)]
    kept = calibration.undetermined
    terms = [(name, value + " (not determined)" * (name in kept)) for name, value in terms]
    if throttle := hardware.throttle:
        slower = (
            f"{throttle.slowdown:.1%} slower once prefill has run for {throttle.window_ms:g} ms"
        )
        terms.append(("power limit", f"up to {slower} or more"))
    terms += [
        (
            name,
            f"{fit.bandwidth_gb_per_s:,.4g} GB/s, {fit.write_us:,.0f} us a write, "
            f"{fit.piece_us:.3g} a piece, {fit.latency_us:.0f} a message",
        )
        for name, fit in hardware.transports.items()
    ]
    residuals = [("fit", "points", "median error", "worst")] + [
        (name, str(fit.points), f"{fit.median_percent:.1f}%", f"{fit.worst_percent:.1f}%")
        for name, fit in calibration.residuals.items()
    ]
    warnings = [f"warning: {warning}" for warning in calibration.warnings]
    if kept:
        warnings.insert(0, "What the timings do not determine keeps the base profile's value.")
    lines = [
        hardware.description,
        "",
        *table(terms, "<<"),
        "",
        *table(residuals, "<>>>"),
        "",
        f"Prefill was measured up to {reach.prefill_tokens:,} new tokens and a context of "
        f"{reach.prefill_context:,};",
        f"decode up to {reach.decode_batch_size:,} requests and {reach.decode_context:,} tokens.",
        *warnings,
        f"Use it with --set hardware={file}",
    ]
    return printable("\n".join(lines))


def _engine_terms(hardware: Hardware) -> list[tuple[str, str]]:
    engine, kernels = engine_in(hardware), hardware.kernels
    host, small = engine.host_factor, f"{hardware.overhead.layer_us:.4g} us a layer"
    if kernels:
        small = f"{kernels.latency_us * engine.kernel_factor:.3g} us each"
    return [
        (NARROW_BATCHES, f"no faster than a batch of {hardware.tiles.decode_requests:.3g}"),
        (SMALL_KERNELS, small),
        (REQUESTS, f"{engine.request_us:.3g} us"),
        (HOST, f"{host * engine.launch_us:.3g} us a kernel, {host * engine.step_us:.0f} a step"),
        (HTTP, f"{host * engine.http_ms:.3g} ms, and {host * engine.tokenize_us:.3g} us a token"),
    ]
