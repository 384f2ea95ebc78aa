"""OpenAI's Responses API, over the service of chat completions."""
