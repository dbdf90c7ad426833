"""The bundled scenarios for SGLang, and the verdict of each."""

HAZARDS = {
    "h1": "corruption",
    "h2": "deadlock",
    "h3": "stall",
    "h4": "leak",
    "h5": "leak",
    "h6": "crash",
}
LIVE = {
    "sglang-oversized-prompt": "stall",
    "sglang-retraction-deadlock": "deadlock",
    "sglang-stale-routes": "stall",
    "sglang-denied-session": "stall",
    "sglang-room-leak": "leak",
    "sglang-late-write": "corruption",
}
