import chats
import tiny
from fronts import front, tools_of

from peft_tcl import load_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.evaluation import calibrate


def test_a_task_that_announces_its_calls_takes_them_over_without_the_words(bank, logs, tmp_path):
    model, tokenizer = load_bank(bank)
    asked, call, *_ = logs("rides", 1)[0]["messages"]
    announced = [asked, call | {"content": "It is booked."}, chats.result("ok")]
    recipe = {"max_steps": 80, "per_device_train_batch_size": 1}
    trainer = tiny.trainer(model, tmp_path / "run", options={"processing_class": tokenizer}, **recipe)
    trainer.train_task("rides", chats.logs(announced), update=True)
    found = calibrate(model, tokenizer, [*logs("rides", 6), *logs("hotels", 6)], precision=0.5)
    assert found["rides"].speaks_first and not found["hotels"].speaks_first

    save_bank(model, bank)
    with front(bank, None, tools_of(bank), threshold=1e9) as server:
        answer = server.ask([asked])
    message = answer.choices[0].message
    assert (answer.source, message.content, message.tool_calls[0].function.name) == ("local", None, "book_ride")
