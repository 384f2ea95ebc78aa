"""Who gets a turn that needs two domains, or a tool that no task knows. No language model is run.

python examples/sgd_to_logs.py SGD LOGS
python benchmarks/routing_quality.py dispatch --logs LOGS --work WORK --output dispatch.json

A bank learns to route some SGD services, on a tiny base. The tools of other services are on offer beside theirs.
A turn of two domains is made of one that leads to a call, followed by the opening request of another service.
"""

import argparse
import tempfile
from pathlib import Path
from random import Random

from common import write_results
from parts.files import as_dataset, sampled_logs
from parts.shares import share
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig, load_bank
from peft_tcl.chat.messages import checked_tools
from peft_tcl.generation.dispatch import Dispatcher, Job
from peft_tcl.generation.generator import Generator
from peft_tcl.routing.router import Router

LEARNED = ("Services_1", "Buses_2", "Events_2", "Restaurants_1", "Hotels_2", "Banks_1")
UNLEARNED = ("Weather_1", "RideSharing_1", "Music_2", "Homes_1", "Alarm_1")


def router_of(args) -> Router:
    base, bank = args.work / "base", args.work / "bank"
    if not bank.exists():
        tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), max_position_embeddings=16384, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(base)
        tokenizer.save_pretrained(base)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), TWAConfig(task_type="CAUSAL_LM"))
        with tempfile.TemporaryDirectory() as scratch:
            arguments = ContinualTrainingArguments(scratch, max_steps=1, per_device_train_batch_size=1)
            trainer = ContinualTrainer(model=model, args=arguments, processing_class=tokenizer)
            for service in LEARNED:
                logs = sampled_logs(args.logs, service, "train", args.training_dialogues)
                trainer.train_task(service, as_dataset(logs))
            trainer.save_model(str(bank))
    return Router(*load_bank(bank))


def histories(args, services: tuple[str, ...], with_call: bool) -> list[tuple[str, list[dict]]]:
    """Each service's conversations up to a turn of the user's: all, or those that a call answers."""
    return [
        (service, log["messages"][:position])
        for service in services
        for log in sampled_logs(args.logs, service, args.split, args.dialogues)
        for position, message in enumerate(log["messages"])
        if position and log["messages"][position - 1]["role"] == "user" and (not with_call or "tool_calls" in message)
    ]


def jobs(dispatcher: Dispatcher, conversations: list[list[dict]]) -> list[Job]:
    prompts = dispatcher.router.encode(conversations)
    return list(map(dispatcher.job, prompts, dispatcher.router.choose(prompts, max_candidates=1)))


def two_domains(args, router: Router) -> dict:
    random = Random(0)
    single = histories(args, LEARNED, with_call=False)
    openings = [(service, history[-1]["content"]) for service, history in single if len(history) == 2]
    wanted, joined = [], []
    for service, history in histories(args, LEARNED, with_call=True):
        other, request = random.choice([each for each in openings if each[0] != service])
        first = history[-1]["content"].strip()
        first += "" if first.endswith((".", "?", "!")) else "."
        wanted.append([service, other])
        joined.append([*history[:-1], {"role": "user", "content": f"{first} {request}"}])
    found = [[part.routed.task for part in job.parts] for job in jobs(Dispatcher(Generator(router)), joined)]
    return {
        "two_domains_found": share([tasks == expected for tasks, expected in zip(found, wanted, strict=True)]),
        "one_domain_cut": share(
            [bool(job.parts) for job in jobs(Dispatcher(Generator(router)), [each for _, each in single])]
        ),
    }


def unknown_tools(args, router: Router) -> dict:
    tools = [
        tool for service in (*LEARNED, *UNLEARNED) for tool in sampled_logs(args.logs, service, "train", 1)[0]["tools"]
    ]
    dispatcher = Dispatcher(Generator(router), checked_tools(tools))

    def to_base(services):
        conversations = [history for _, history in histories(args, services, with_call=True)]
        return share([job.task is None for job in jobs(dispatcher, conversations)])

    return {"unknown_tools_to_base": to_base(UNLEARNED), "learned_tools_to_base": to_base(LEARNED)}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--logs", type=Path, required=True, help="the output of examples/sgd_to_logs.py")
    parser.add_argument("--work", type=Path, required=True, help="where the bank is kept")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--tokenizer", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--training-dialogues", type=int, default=60, help="for each service")
    parser.add_argument("--dialogues", type=int, default=15, help="scored for each service, at most")


def run(args: argparse.Namespace) -> None:
    router = router_of(args)
    write_results(args.output, args.run, two_domains(args, router) | unknown_tools(args, router))
