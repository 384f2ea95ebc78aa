"""The name by which serving_speed.py imports this part."""

from parts.tool_calls.peers import parse_hermes, render

__all__ = ["parse_hermes", "render"]
