"""Answer routed prompts."""
