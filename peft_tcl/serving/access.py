"""Who may use the server: whoever has its key or, if it has none, a program on the same machine."""

from __future__ import annotations

import hmac
import ipaddress
import re

from fastapi import Request

from .errors import Refusal
from .settings import ServeSettings

# A web page can reach loopback under a domain name of its own, but no page has one of these for its origin.
_LOCAL_HOST = re.compile(r"(localhost\.?|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]+)?", re.IGNORECASE)


def check_access(request: Request, settings: ServeSettings) -> None:
    if settings.api_key:
        _check_key(request, settings.api_key)
        return
    _check_not_from_a_page(request)
    if not settings.allow_keyless:
        _check_local(request)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _check_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not (hmac.compare_digest(given.encode("latin-1"), key.encode()) and scheme.lower() == "bearer"):
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise Refusal(401, message, "invalid_api_key")


def _check_not_from_a_page(request: Request) -> None:
    """A browser says where a request comes from, and sends no JSON to another site without asking it first."""
    if "origin" in request.headers or request.headers.get("sec-fetch-site", "none") != "none":
        raise Refusal(403, "A web page cannot use a server that has no key. Start it with --api-key.", "key_needed")
    media_type = request.headers.get("content-type", "application/json").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise Refusal(415, "Send the request with `Content-Type: application/json`.")


def _check_local(request: Request) -> None:
    is_near = request.client is None or is_loopback(request.client.host)  # A Unix socket has no address.
    if not (is_near and _LOCAL_HOST.fullmatch(request.headers.get("host", "localhost"))):
        message = "With no key, this server answers only at localhost. Start it with --api-key, or --allow-keyless."
        raise Refusal(403, message, "key_needed")
