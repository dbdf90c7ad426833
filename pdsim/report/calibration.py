"""A calibrated profile, for the terminal."""

from pathlib import Path

from pdsim.report.text import printable, table
from pdsim.scenario.hardware import Hardware

_POOR_FIT_PERCENT = 10


def render_profile(hardware: Hardware, file: Path) -> str:
    assert hardware.calibration
    shares, overhead, reach = hardware.efficiency, hardware.overhead, hardware.calibration.reach
    terms = [
        ("matrix products", f"{hardware.bf16_tflops * shares.matmul:.4g} TFLOP/s"),
        ("prefill attention", f"{hardware.bf16_tflops * shares.attention:.4g} TFLOP/s"),
        ("reading weights", f"{hardware.memory_gb_per_s * shares.memory:.4g} GB/s"),
        (
            "reading KV",
            f"{hardware.memory_gb_per_s * (shares.kv_memory or shares.memory):.4g} GB/s",
        ),
        (
            "small kernels",
            f"{overhead.layer_us:.4g} us a layer, {overhead.request_us:.4g} a request",
        ),
        ("host", f"{overhead.tick_us:.4g} us an iteration, {overhead.launch_us:.4g} a launch"),
    ]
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
        for name, fit in hardware.calibration.residuals.items()
    ]
    warnings = [
        f"The {name} fit is poor, so its predictions will be too. Was the machine busy?"
        for name, fit in hardware.calibration.residuals.items()
        if name in ("prefill", "decode") and fit.median_percent > _POOR_FIT_PERCENT
    ]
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
