"""The server as a Ray Serve deployment in front of vLLM. It keeps no conversation, so any replica takes any request.

peft-tcl export bank --format peft --output-dir loras   # and start vLLM with the flags that this prints
pip install "ray[serve]"
serve run --app-dir examples ray_serve:build bank=/shared/loras engine_url=http://127.0.0.1:8001 replicas=2

Every node needs the export's folder under that path. PEFT_TCL_API_KEY sets the key that clients must send. Without
one, only programs on the same machine are answered.
"""

import os

from ray import serve

from peft_tcl.serving import ServeSettings
from peft_tcl.serving.app import create_app


def build(args: dict[str, str]) -> serve.Application:
    key = os.environ.get("PEFT_TCL_API_KEY")
    settings = ServeSettings(args["bank"], engine="vllm", engine_url=args["engine_url"], api_key=key)

    @serve.deployment(
        num_replicas=int(args.get("replicas", 2)), max_ongoing_requests=settings.max_batch + settings.max_queue
    )
    @serve.ingress(lambda: create_app(settings))  # called in each replica
    class Front:
        pass

    return Front.bind()
