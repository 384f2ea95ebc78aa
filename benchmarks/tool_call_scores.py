"""The name by which serving_speed.py imports this part."""

from parts.tool_calls.scores import calls

__all__ = ["calls"]
