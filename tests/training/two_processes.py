"""Run by test_processes.py, alone and as two processes: learn, evaluate and route, and save what came out."""

import sys

import tiny
import torch

from peft_tcl import route_by_loss, score_tasks


def run(folder, batch_size):
    model, tokenizer = tiny.fresh_model(), tiny.tokenizer()
    plain = {"optim": "sgd", "train_sampling_strategy": "sequential", "per_device_eval_batch_size": 2}
    trainer = tiny.trainer(model, folder, per_device_train_batch_size=batch_size, **plain)
    trainer.train_tasks({task: tiny.dataset(task) for task in ("hotel", "taxi")})
    trainer.train_task("hotel", tiny.dataset("hotel"), update=True)

    fixed, prompts = tiny.bank_model(), [row["prompt"] for task in tiny.WORDS for row in tiny.rows(task)[:5]]
    shared = {"accelerator": trainer.accelerator, "max_batch_tokens": 16}
    passes = []
    fixed.base_model.model.register_forward_hook(lambda *call: passes.append(1))
    scores = score_tasks(fixed, tokenizer, prompts, **shared)
    return {
        "passes": len(passes),
        "scores": scores,
        "texts": [
            out.text for out in route_by_loss(fixed, tokenizer, prompts, batch_size=4, max_new_tokens=3, **shared)
        ],
        "weights": {key: value for key, value in model.state_dict().items() if ".twa." in key and "_bank" not in key},
        "loss": trainer.evaluate_task("taxi", tiny.dataset("taxi").select(range(7)))["loss"],
        "rank": trainer.accelerator.process_index,
        "broadcasts": trainer.accelerator.ddp_handler.broadcast_buffers,
    }


if __name__ == "__main__":
    result = run(sys.argv[1], batch_size=4)
    torch.save(result, f"{sys.argv[1]}/{result['rank']}.pt")
