"""The parts of vLLM's API that the front uses, over stock PEFT, with the limits and defaults of vLLM 0.36's source."""

import json
from pathlib import Path

import torch
from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse, StreamingResponse
from peft import PeftModel
from transformers import AutoModelForCausalLM

BASE = "the-base"
MAX_LISTED = 1024  # v1/worker/gpu/sample/logit_bias.py. Its engine checks this, and dies.
MAX_LOGPROBS = 20
# What a request leaves out comes from the model's generation config, and so does a cap on each request's tokens.
GENERATION_CONFIG = {
    **{"repetition_penalty": 1.9, "presence_penalty": -2.0, "frequency_penalty": -2.0},
    **{"temperature": 1.5, "top_k": 2, "top_p": 0.5, "min_p": 0.5, "max_new_tokens": 16},
}
NEUTRAL = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "top_k": 0, "min_p": 0}


def error(status, message):
    return JSONResponse({"error": {"message": message, "type": "Error", "param": None, "code": status}}, status)


def first_fault(body, size, max_model_len):
    """Why vLLM would answer 400."""
    allowed = body.get("allowed_token_ids")
    salt = body.get("cache_salt", "none")
    tokens = [*body["prompt"], *(allowed or ()), *map(int, body.get("logit_bias") or ())]
    holds = {
        "the prompt must leave room for a token": 0 < len(body["prompt"]) < max_model_len,
        "max_tokens must be from 1 to max_model_len": 1 <= body["max_tokens"] <= max_model_len,
        "a token is outside the vocabulary": all(0 <= token < size for token in tokens),
        "allowed_token_ids must not be empty": allowed != [],
        "temperature must be from 0 to 2": 0 <= body["temperature"] <= 2,
        "top_p must be above 0 and at most 1": 0 < body["top_p"] <= 1,
        "logprobs is above max_logprobs": body["logprobs"] <= MAX_LOGPROBS,
        "seed must fit 64 bits": -(2**63) <= body["seed"] < 2**63,
        "cache_salt is too long, empty, or has a reserved character": 0 < len(salt) <= 128
        and not {*salt} & {*"@/\\\0"},
    }
    return next((fault for fault, is_kept in holds.items() if not is_kept), None)


@torch.no_grad()
def next_token(model, ids, body):
    """The greedy token, and the raw log-probabilities of it and of the likeliest."""
    chances = model(input_ids=torch.tensor([ids]), logits_to_keep=1).logits[0, -1].log_softmax(0)
    scores = chances.clone()
    bias = body.get("logit_bias") or {}
    scores[list(map(int, bias))] += torch.tensor(list(bias.values())).clamp(-100, 100)
    among = torch.tensor(body.get("allowed_token_ids") or range(len(scores)))
    token = int(among[scores[among].argmax()])
    listed = [token, *chances.topk(body["logprobs"]).indices.tolist()]
    return token, {f"token_id:{each}": float(chances[each]) for each in listed}


def stand_in(base, loads=True, max_model_len=1024, max_lora_rank=16):
    app = FastAPI()
    models = {BASE: AutoModelForCausalLM.from_pretrained(base)}

    def load(name, path):
        models[name] = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), path)

    @app.get("/health")
    def health():
        if app.state.is_dead:
            raise HTTPException(503)

    @app.get("/v1/models")
    def listed():
        adapters = [{"id": name, "parent": BASE, "max_model_len": None} for name in models if name != BASE]
        return {"data": [{"id": BASE, "parent": None, "max_model_len": max_model_len}, *adapters]}

    def load_adapter(body: dict):
        rank = json.loads(Path(body["lora_path"], "adapter_config.json").read_text())["r"]
        if body["lora_name"] in models:
            return error(400, "That adapter is loaded already.")
        if rank > max_lora_rank:
            return error(500, f"LoRA rank {rank} is greater than max_lora_rank {max_lora_rank}.")
        return app.state.load(body["lora_name"], body["lora_path"])

    @app.post("/v1/completions")
    def complete(given: dict):
        app.state.bodies.append(given)
        body = GENERATION_CONFIG | given
        fault = first_fault(body, models[BASE].config.vocab_size, max_model_len)
        if body["model"] not in models:
            return error(404, "There is no such model.")
        if fault:
            return error(400, fault)
        app.state.is_dead |= any(len(body.get(key) or ()) > MAX_LISTED for key in ("allowed_token_ids", "logit_bias"))
        if app.state.is_dead:
            return error(500, "The engine is dead.")
        if body["temperature"] or any(body[key] != value for key, value in NEUTRAL.items()):
            return error(501, "The stand-in is greedy and has no penalties, and vLLM would not be here.")

        def events(ids):
            for _ in range(min(body["max_tokens"], body["max_new_tokens"], max_model_len - len(ids))):
                token, top = next_token(models[body["model"]], ids, body)
                ids.append(token)
                found = {"tokens": [f"token_id:{token}"], "top_logprobs": [top]}
                yield f"data: {json.dumps({'choices': [{'logprobs': found}]})}\n\n"
            yield "data: [DONE]\n\n"

        return StreamingResponse(events(list(body["prompt"])))

    if loads:
        app.post("/v1/load_lora_adapter")(load_adapter)
    app.state.load = load
    app.state.models = models
    app.state.is_dead = False
    app.state.bodies = []
    return app
