"""The route of a conversation, with the real default encoder and requests in words that training never saw."""

from itertools import product

import chats
import pytest
import tiny
from chats import calls, reply, result, user

from peft_tcl import Assistant, add_prototypes, route_by_loss
from peft_tcl.routing.turns import UserTurn, turns_in

TOKENIZER = chats.tokenizer()
ASKS = ("I need {}", "Can you get me {}?", "Please arrange {} for tomorrow", "I am looking for {}", "Book {} for me")
WANTS = {
    "taxi": ("a taxi", "a cab to the airport", "a ride downtown", "a driver to pick me up", "a shared car ride"),
    "hotel": ("a hotel", "a double room", "a bed for two nights", "a suite with breakfast", "a cheap hostel"),
    "music": ("some jazz", "a song by the Beatles", "a playlist for running", "their new album", "a quiet tune"),
}
LATER = (
    "There will be two of us tonight",
    "At five",
    "In Leeds please",
    "How much is that going to cost me?",
    "That will do, thank you",
)
LONG_NAMES = ("Alexandra Featherstonehaugh", "Екатерина Владимировна Иванова")
TAXI, HOTEL, MUSIC = (
    "Could someone drive me to the station?",
    "We want somewhere to sleep tonight",
    "Put on a rock record",
)


@pytest.fixture(scope="module", params=["requests", "conversations"])
def model(request, real_encoder):
    model = tiny.bank_model(WANTS, chats.base_model(TOKENIZER))
    prompts = {task: [ask.format(want) for ask, want in product(ASKS, own)] for task, own in WANTS.items()}
    if request.param == "conversations":
        prompts = {task: [[user(text), *map(user, LATER)] for text in own] for task, own in prompts.items()}
    add_prototypes(model, TOKENIZER, prompts, router_encoder=real_encoder)
    return model


def route(model, *messages, **options):
    return route_by_loss(model, TOKENIZER, [list(messages)], max_new_tokens=0, **options)[0]


def talk(*texts):
    return [message for text in texts for message in (reply("Shall I go on?"), user(text))][1:]


def test_new_words_find_their_task(model):
    assert [route(model, user(text)).task for text in (TAXI, HOTEL, MUSIC)] == list(WANTS)


@pytest.mark.parametrize("texts", [[HOTEL], [TAXI, "yes please"], [TAXI, HOTEL]])
def test_system_text_plays_no_part(model, texts):
    system = {"role": "system", "content": "You play songs, albums and jazz playlists. " * 5}
    everything = {"max_candidates": 3, "shortlist_margin": 1000}
    assert route(model, system, *talk(*texts), **everything) == route(model, *talk(*texts), **everything)


@pytest.mark.parametrize("turns", [1, 40])
@pytest.mark.parametrize(
    "text", ["Now I want a jazz playlist", "Thanks, that taxi suits me. I also need some jazz songs."]
)
def test_a_new_topic_switches_at_once_however_long_the_history(model, turns, text):
    assert route(model, *talk(*[TAXI] * turns, text)).task == "music"


@pytest.mark.parametrize("answer", ["Yes please", "the second one", "Tuesday", "Ely", "nope", "3", *LONG_NAMES])
def test_a_short_answer_stays_with_the_task_in_hand_and_passes_the_threshold(model, answer):
    for task, want in (("taxi", "a taxi"), ("hotel", "a hotel"), ("music", "some jazz")):
        assert route(model, *talk(MUSIC, f"I need {want}", answer), threshold=0).task == task


def test_a_tools_result_stays_with_the_task_in_hand(model):
    asked = [user(TAXI), calls(("book", {}))]
    assert route(model, *asked, result("a hotel with a double room " * 9)).scores == route(model, user(TAXI)).scores


def test_a_user_can_come_back(model):
    texts = [TAXI, "I need a hotel room as well", "yes", "Back to my taxi to the airport", "ok"]
    tasks = [route(model, *talk(*texts[:end])).task for end in range(1, 6)]
    assert tasks == ["taxi", "hotel", "hotel", "taxi", "taxi"]


def test_an_aside_matches_nothing_and_leaves_the_task_in_hand(model):
    texts = ["I need a hotel", "Explain how photosynthesis works in desert plants", "the second one"]
    assert [route(model, *talk(*texts[:end]), threshold=0).task for end in (1, 2, 3)] == ["hotel", None, "hotel"]


def test_the_assistant_takes_the_route_of_its_messages(model):
    assistant, tasks = Assistant(model, TOKENIZER, max_new_tokens=2), []
    for text in (TAXI, "yes please", "I need a hotel room as well", "the second one"):
        answer = assistant.say(text)
        routed = route(model, *assistant.messages[:-1])
        assert (answer.task, answer.margin) == (routed.task, routed.margin)
        tasks.append(answer.task)
    assert tasks == ["taxi", "taxi", "hotel", "hotel"]


def test_a_conversations_route_depends_on_no_other_in_its_batch(model):
    conversations = [talk(TAXI, "yes"), talk(HOTEL), talk(MUSIC, "I need a hotel room as well", "ok")]
    together = route_by_loss(model, TOKENIZER, conversations, max_new_tokens=0)
    for out, messages in zip(together, conversations, strict=True):
        assert out.scores == pytest.approx(route(model, *messages).scores, abs=1e-4)


def test_turns_hold_the_users_words_and_what_the_assistant_did_around_them():
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "book"}}]}
    messages = [reply("Hello"), user(" a cab "), called, result(1), reply("Booked. More?"), user("Thanks! A room. Now")]
    turns = turns_in(messages)
    assert turns == [UserTurn("a cab", "", "book"), UserTurn("Thanks! A room. Now", "Booked. More?")]
    assert [(turn.ending, turn.was_asked) for turn in turns] == [("", False), ("A room. Now", True)]


def test_a_short_request_that_answers_no_question_can_match_nothing(model):
    asked = [user("I need a hotel"), reply("It is booked.")]
    assert route(model, *asked, user("explain photosynthesis"), threshold=0).task is None
    assert route(model, *asked, user("thank you so much"), threshold=0).task == "hotel"


def test_confidence_is_low_for_a_request_of_no_task(model):
    assert route(model, user("Explain how photosynthesis works in desert plants")).confidence < 0.1
    assert route(model, user("I need a hotel")).confidence > 0.9


def test_roles_count_under_their_other_names(model):
    names, messages = {"user": "Human", "assistant": "gpt"}, talk(TAXI, "I need a hotel room as well", "yes")
    renamed = [message | {"role": names[message["role"]]} for message in messages]
    assert route(model, *renamed).scores == route(model, *messages).scores
