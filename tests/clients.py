"""OpenAI's own client, and the requests that the served bank has learned."""

import ssl
import time

import chats
import httpx2
from openai import OpenAI

RIDE, STAY = chats.ride("Ely"), chats.stay("Ely")
HISTORIES = [RIDE[:1], RIDE[:3], RIDE[:5], STAY[:1], STAY[:4], STAY[:3]]
TASKS = ["rides", "rides", "rides", "hotels", "hotels", "hotels"]
# No certificate is trusted, which spares each client the reading of the system's. The tests' servers speak plain HTTP.
LOCAL = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}


def http(url):
    return httpx2.Client(base_url=url, timeout=60, **LOCAL)


def client(url, key="none"):
    return OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=httpx2.Client(**LOCAL), timeout=60)


def ask(url, messages, model="auto", **options):
    with client(url) as own:
        return own.chat.completions.create(model=model, messages=messages, **options)


def message(answer):
    """As `route_by_loss` gives it."""
    found = answer.choices[0].message.model_dump(exclude_none=True)
    return {"content": None, **found}


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def eventually(holds):
    for _ in range(3000):
        if holds():
            return
        time.sleep(0.01)
    raise AssertionError("It never came true.")
