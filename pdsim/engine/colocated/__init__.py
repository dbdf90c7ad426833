"""The baseline without disaggregation: one scheduler does both prefill and decode."""
