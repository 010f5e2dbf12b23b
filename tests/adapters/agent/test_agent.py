"""The built-in agent against a real gateway. The scripted policy knows only what its prompt shows."""

import json
import re
import threading
import uuid

import pytest

from forgeway import ForgewayError
from forgeway.adapters.agent import Agent, Endpoint
from tests.support.launching import asked, episodes_of, launch, write_tasks
from tests.support.written_replies import written

LIMIT, PAGES = 900, 24
TASK = "Read every page, and give the sum of their numbers."


def page(number: int) -> str:
    """Read a page."""
    return f"secret{number:02} holds {number}. " + "The rest of this page is about the weather. " * 11


def calls(*pairs, text=""):
    return written("", text, [(name, json.dumps(arguments)) for name, arguments in pairs]).replace(
        "<think></think>", ""
    )


def reader(engine, action, *, notes=False):
    """Carries a running sum in what it writes, and takes `action` when it is told that the context is filling."""

    def reply(body):
        prompt = asked(engine, body)
        done, total = max(((int(a), int(b)) for a, b in re.findall(r"p(\d+)=(\d+)", prompt)), default=(0, 0))
        if found := re.search(rf"secret{done + 1:02} holds (\d+)", prompt):
            done, total = done + 1, total + int(found[1])
        state, latest = f"p{done}={total}", prompt.rpartition("<|im_start|>user")[2]
        if "Summarize what" in latest:
            return state
        if done == PAGES:
            return str(total)
        if action and "% full" in latest:
            return calls((action, {"notes": state} if action == "restart" else {}), text=state)
        return calls(*[("note", {"text": state})] * notes, ("page", {"number": done + 1}), text="" if notes else state)

    engine.script = reply


@pytest.fixture
def episode(gateway):
    name = uuid.uuid4().hex
    return name, Endpoint(base_url=f"{gateway.url}/e/{name}/v1")


@pytest.mark.parametrize(
    ("context", "action", "taken"),
    [
        ("policy", "summarize", "summarize"),
        ("policy", "restart", "restart"),
        ("policy", "drop_results", "drop"),
        ("summarize", None, "summarize"),
        ("restart", None, "restart"),
        ("drop", None, "drop"),
    ],
)
def test_it_finishes_a_task_three_times_its_context_and_no_dropped_text_returns(
    gateway, episode, context, action, taken
):
    # Dropping keeps the policy's own turns, so it needs results that are large beside them.
    limit, repeats = (3 * LIMIT, 4) if taken == "drop" else (LIMIT, 1)

    def long_page(number: int) -> str:
        return page(number) + page(0)[20:] * (repeats - 1)

    long_page.__name__ = "page"
    reader(gateway.engine, action, notes=context == "restart")
    result = Agent(tools=[long_page], context=context, context_limit=limit).run(TASK, episode[1])
    assert (result.answer, result.ending) == (str(sum(range(PAGES + 1))), "answer")
    assert set(result.context_actions) == {taken}

    stored = gateway.calls(episode[0])
    assert [call["id"] for call in stored] == result.call_ids
    assert all(call["excluded"] is None for call in stored)
    assert max(len(call["prompt"]) + len(call["completion_ids"]) for call in stored) <= limit
    assert sum(len(gateway.engine.encode(long_page(n))) for n in range(PAGES)) >= 3 * limit
    prompts = [asked(gateway.engine, call) for call in stored]
    assert "secret01" not in prompts[-1]
    for number in range(1, PAGES + 1):
        assert re.fullmatch("0+1+0*", "".join(str(int(f"secret{number:02}" in prompt)) for prompt in prompts))


def test_a_policy_that_does_not_manage_its_context_runs_out_of_it(gateway, episode):
    reader(gateway.engine, None)
    result = Agent(tools=[page], context_limit=LIMIT).run(TASK, episode[1])
    assert (result.answer, result.context_actions) == ("", [])
    assert result.ending in ("context", "length")


async def test_the_gradient_reaches_the_context_action_the_summary_and_the_rewritten_context(gateway):
    import torch

    from forgeway.pool import open_pool
    from forgeway.pool.window.groups import load_group
    from forgeway.trainer.step.batch import TrainBatch
    from forgeway.trainer.step.objective import Objective
    from forgeway.trainer.tree import Scorer
    from tests.support.tiny_models import tiny_model

    with gateway.client() as forge:
        group = forge.open_group("pages", size=2)
        for one, action, budget in zip(group.episodes, ("summarize", None), (8, 1), strict=True):
            reader(gateway.engine, action)
            agent = Agent(tools=[page], context_limit=LIMIT, max_calls=budget)
            agent.run(TASK, Endpoint(base_url=one.base_url, api_key=one.api_key))
            one.finish(reward=float(bool(action)))
    async with open_pool(gateway.settings) as pool, pool._database.transaction() as tx:
        batch = TrainBatch.from_groups([await load_group(tx, group.id)], gateway.settings.reward)
    model = tiny_model(vocab_size=49152)
    scores = Scorer(model).score(batch.forest)
    d_logprobs = Objective(gateway.settings.train).share(batch, batch.forest, scores).d_logprobs
    scores.logprobs.backward(d_logprobs)
    by_call = {
        key: (logprobs, gradient)
        for key, logprobs, gradient in zip(
            batch.forest.keys,
            scores.logprobs.split(batch.forest.lengths),
            d_logprobs.split(batch.forest.lengths),
            strict=True,
        )
    }
    stored = gateway.calls(group.episodes[0].id)
    at = next(at for at, call in enumerate(stored) if "summarize" in str(call["reply"]))
    action, summary, later = stored[at : at + 3]
    assert summary["reply"]["content"] in asked(gateway.engine, later)
    assert "secret" not in asked(gateway.engine, later)
    assert model.get_input_embeddings().weight.grad.abs().sum() > 0
    for call in (action, summary, later):
        logprobs, gradient = by_call[call["id"]]
        assert len(gradient) == len(call["completion_ids"])
        assert (gradient < 0).all()  # a step of descent raises every one of them
        ids = torch.tensor(call["prompt"] + call["completion_ids"])
        with torch.no_grad():
            logits = model(ids[None], logits_to_keep=len(logprobs) + 1).logits[0, :-1]
        alone = logits.log_softmax(-1).gather(1, ids[-len(logprobs) :, None])[:, 0]
        assert torch.allclose(logprobs, alone, atol=1e-3)


def test_calls_of_one_reply_run_side_by_side_and_mistakes_come_back_as_text(gateway, episode):
    together = threading.Barrier(2, timeout=30)

    def meet(name: str) -> dict:
        together.wait()
        return {"met": name}

    def crash() -> str:
        raise KeyError("lost")

    mistakes = calls(("meet", {"nam": 1}), ("crash", {}), ("fly", {}))
    gateway.engine.say(calls(("meet", {"name": "a"}), ("meet", {"name": "b"})), mistakes, "Done.")
    assert Agent(tools=[meet, crash]).run("Meet.", episode[1]).answer == "Done."
    last = asked(gateway.engine, gateway.engine.requests[-1])
    assert re.search(r'(?s)"met": "a".*"met": "b".*name: Missing.*KeyError.*no such tool', last)
    assert [call["fork_reason"] for call in gateway.calls(episode[0])] == [None] * 3


def test_a_sub_agent_is_a_branch_of_the_episode_and_shares_the_budget(gateway, episode):
    gateway.engine.say(calls(("delegate", {"task": "Look it up."})), calls(("page", {"number": 7})), "Seven.", "7")
    result = Agent(tools=[page], subagents=True).run("Outer task.", episode[1])
    prompts = [asked(gateway.engine, call) for call in gateway.calls(episode[0])]
    assert (result.answer, len(result.call_ids)) == ("7", 4)
    assert ["Outer task." in prompt for prompt in prompts] == [True, False, False, True]
    assert "Seven." in prompts[3]
    assert "secret07" not in prompts[3]

    gateway.engine.script = lambda body: calls(("delegate", {"task": "Again."}))
    result = Agent(subagents=True, max_calls=3).run("Loop.", episode[1])
    assert (result.ending, len(result.call_ids)) == ("max_calls", 3)


def test_a_failing_endpoint_is_raised_not_taken_for_an_answer(gateway):
    with pytest.raises(ForgewayError, match="404"):
        Agent().run("Hello", Endpoint(base_url=f"{gateway.url}/v1", model="policy@99"))


def test_the_command_works_in_the_episodes_folder(gateway, tmp_path):
    gateway.engine.say(calls(("shell", {"command": "cat number"})), "It is 12.")
    tasks = write_tasks(tmp_path, [{"prompt": "Which number?", "answer": 12}])
    hooks = ("--setup", "echo 12 > number", "--verify", "forgeway verify number")
    launch(gateway.settings, tasks, "--group-size", 1, *hooks, agent=["forgeway", "agent", "--", "{prompt}"])
    assert [episode["reward"] for episode in episodes_of(gateway, tasks)] == [1]
    assert "Result: 12" in asked(gateway.engine, gateway.engine.requests[-1])
