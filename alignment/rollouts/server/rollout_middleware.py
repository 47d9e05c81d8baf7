"""ASGI middleware that asks for the API key. vLLM's own check leaves out the paths that replace the weights."""

import os
import secrets
from typing import Any


class RequireKey:
    """Refuses every request without VLLM_API_KEY, except for /health, which TRL asks outside its session."""

    def __init__(self, app: Any) -> None:
        self.app, self.expected = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] == "/health"
        if is_open or secrets.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self.expected):
            await self.app(scope, receive, send)
        elif scope["type"] == "http":  # a WebSocket is refused by not being accepted
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
