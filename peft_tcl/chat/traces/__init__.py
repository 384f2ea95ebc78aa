"""Traces: the steps of an agent's run as a tracing tool records them, from which the model's requests are taken."""
