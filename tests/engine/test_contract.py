"""What the gateway relies on, checked in the same way on the built-in engine and on a real vLLM."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from uuid import uuid4

import httpx
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.gpu import on_a_gpu
from tests.support.vllm import CONTEXT, running_builtin, running_vllm, save_random_adapter, save_tiny_llama

PROMPT = [504, 3575, 282, 4649, 314]
LONG_PROMPT = list(range(1000, 1300))
EOS = 2


class Served:
    """An engine, with transformers' copy of each model that it serves."""

    def __init__(self, http, folder, log):
        self.log = log
        self.http, self.folder, self.base = http, folder, str(folder)
        self.references = {self.base: AutoModelForCausalLM.from_pretrained(folder)}
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def body(self, **fields):
        fixed = {"model": self.base, "prompt": PROMPT, "max_tokens": 8, "seed": 1}
        return fixed | {"logprobs": 0, "return_token_ids": True} | fields

    def post(self, **fields):
        return self.http.post("/v1/completions", json=self.body(**fields))

    def choice(self, **fields):
        return self.post(**fields).raise_for_status().json()["choices"][0]

    def cached(self, **fields):
        return self.post(**fields).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    @contextmanager
    def stream(self, **fields):
        with self.http.stream("POST", "/v1/completions", json=self.body(stream=True, **fields)) as response:
            lines = (line.removeprefix("data: ") for line in response.raise_for_status().iter_lines() if line)
            yield (line if line == "[DONE]" else json.loads(line) for line in lines)

    def generate(self, prompt=PROMPT, model=None, stream=False, **sampling):
        """The events of a reply on the generate route. An unstreamed reply is one event."""
        body = {"model": model or self.base, "token_ids": prompt, "stream": stream}
        body["sampling_params"] = {"max_tokens": 8, "seed": 1, "logprobs": 0} | sampling
        with self.http.stream("POST", "/inference/v1/generate", json=body) as response:
            lines = (line.removeprefix("data: ") for line in response.raise_for_status().iter_lines() if line)
            yield from (json.loads(line) for line in lines if line != "[DONE]")

    def load_adapter(self, seed):
        name = f"adapter-{uuid4().hex}"
        folder = self.folder.parent / name
        self.references[name] = save_random_adapter(AutoModelForCausalLM.from_pretrained(self.folder), folder, seed)
        self.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)}).raise_for_status()
        return name

    def logits(self, prompt, reply, model=None):
        with torch.no_grad():
            return self.references[model or self.base](torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]

    def gap(self, choice, model=None, temperature=1.0):
        logits = self.logits(choice["prompt_token_ids"], choice["token_ids"], model)
        return gap(choice, logits / temperature)

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = [sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}"]
        return value

    def wait_for_running(self, count):
        deadline = time.monotonic() + 60
        while self.metric("num_requests_running") != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def swap(self, folder, mode="wait"):
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self.http.post(f"/pause?mode={mode}").raise_for_status()
        self.http.post("/collective_rpc", json=reload).raise_for_status()
        self.http.post("/update_weight_version", json={"new_version": folder.name}).raise_for_status()
        self.http.post("/resume").raise_for_status()


def gap(choice, logits):
    expected = logits.log_softmax(-1)[range(len(logits)), choice["token_ids"]]
    return (expected - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().max().item()


def joined(chunks):
    parts = [chunk["choices"][0] for chunk in chunks if chunk != "[DONE]" and chunk["choices"]]
    return parts[-1] | {
        "prompt_token_ids": parts[0]["prompt_token_ids"],
        "text": "".join(part["text"] for part in parts),
        "token_ids": [token for part in parts for token in part["token_ids"]],
        "logprobs": {
            "token_logprobs": [value for part in parts for value in (part["logprobs"] or {}).get("token_logprobs", [])]
        },
    }


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(running_builtin, id="built-in"),
        pytest.param(running_builtin, id="built-in-on-a-gpu", marks=on_a_gpu()),
        pytest.param(running_vllm, id="vllm", marks=pytest.mark.vllm),
    ],
)
def engine(request, tmp_path_factory):
    folder = save_tiny_llama(tmp_path_factory.mktemp("contract") / "base")
    with request.param(folder) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        yield Served(http, folder, server.log)


@pytest.fixture(scope="module")
def adapter(engine):
    return engine.load_adapter(seed=1)


def test_models_lists_the_base_with_its_context_and_each_adapter_under_it(engine, adapter):
    cards = {card["id"]: card for card in engine.http.get("/v1/models").json()["data"]}
    assert [name for name, card in cards.items() if card["parent"] is None] == [engine.base]
    assert cards[engine.base]["max_model_len"] == CONTEXT
    assert cards[adapter]["parent"] == engine.base
    assert engine.http.get("/version").json()["version"]


def test_ids_logprobs_text_and_usage_agree(engine):
    reply = engine.post().json()
    (choice,) = reply["choices"]
    assert choice["prompt_token_ids"] == PROMPT
    assert len(choice["token_ids"]) == len(choice["logprobs"]["token_logprobs"]) == 8
    assert choice["text"] == engine.tokenizer.decode(choice["token_ids"])
    assert (choice["finish_reason"], choice["stop_reason"]) == ("length", None)
    assert [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [5, 8, 13]


def test_a_stream_carries_the_same_reply_and_ends_with_usage(engine):
    with engine.stream(stream_options={"include_usage": True}) as chunks:
        *parts, usage, done = chunks
    streamed, whole = joined(parts), engine.choice()
    for field in ("prompt_token_ids", "token_ids", "text", "finish_reason"):
        assert streamed[field] == whole[field]
    assert engine.gap(streamed) < 1e-3
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 8, "[DONE]")


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("lora", [False, True], ids=["base", "lora"])
def test_logprobs_are_those_of_transformers_at_the_temperature_asked(engine, adapter, lora, temperature):
    model, other = (adapter, engine.base) if lora else (engine.base, adapter)
    choice = engine.choice(model=model, prompt=LONG_PROMPT, max_tokens=32, temperature=temperature)
    assert engine.gap(choice, model, temperature) < 1e-3
    assert engine.gap(choice, other, temperature) > 0.1


@pytest.mark.parametrize("stream", [False, True])
def test_the_generate_route_samples_as_completions_do_and_names_the_weights(engine, adapter, stream):
    engine.choice(model=adapter)  # A cached prompt rounds differently, which can change a seeded token.
    free = engine.choice(model=adapter, temperature=0.6)
    sampling = {"temperature": 0.6, "top_k": -1, "stop": [engine.tokenizer.decode(free["token_ids"][4])]}
    expected = engine.choice(model=adapter, logprobs=3, return_tokens_as_token_ids=True, **sampling)
    parts = [event["choices"][0] for event in engine.generate(model=adapter, stream=stream, logprobs=4, **sampling)]
    sampled = [entry for part in parts for entry in part["logprobs"]["content"]]
    assert [token for part in parts for token in part["token_ids"]] == expected["token_ids"]
    assert [entry["logprob"] for entry in sampled] == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-3)
    for entry, top in zip(sampled, expected["logprobs"]["top_logprobs"], strict=True):
        assert {f"token_id:{candidate['token_id']}" for candidate in entry["top_logprobs"]} >= top.keys()
    label = engine.http.get("/weight_info").json()["weight_version"]
    assert parts[-1]["finish_reason"] == "stop"
    assert parts[-1]["weight_versions"] == [{"version": label, "start": 0, "end": len(sampled)}]


def test_temperature_zero_takes_the_likeliest_token_and_reports_it_unscaled(engine):
    choice = engine.choice(temperature=0)
    assert choice["token_ids"] == engine.logits(PROMPT, choice["token_ids"]).argmax(-1).tolist()
    assert engine.gap(choice) < 1e-3


def test_top_k_is_part_of_the_logprobs(engine):
    choice = engine.choice(top_k=3)
    logits = engine.logits(PROMPT, choice["token_ids"])
    assert gap(choice, logits.masked_fill(logits < logits.topk(3).values[:, -1:], -torch.inf)) < 1e-3


def test_top_p_is_part_of_the_logprobs(engine):
    choice = engine.choice(top_p=0.6, temperature=0.2)
    logits = engine.logits(PROMPT, choice["token_ids"]) / 0.2
    for row in logits:
        probabilities, order = row.softmax(-1).sort(descending=True)
        row[order[int((probabilities.cumsum(-1) < 0.6).sum()) + 1 :]] = -torch.inf
    assert gap(choice, logits) < 1e-3


def test_penalties_are_part_of_the_logprobs(engine):
    # Negative penalties make tokens repeat, so that the counts matter.
    choice = engine.choice(frequency_penalty=-1.9, presence_penalty=-1.5, temperature=0.5, max_tokens=32)
    reply = choice["token_ids"]
    assert max(map(reply.count, reply)) > 2
    logits = engine.logits(PROMPT, reply)
    for step in range(len(reply)):
        for token in set(reply[:step]):
            logits[step, token] += 1.9 * reply[:step].count(token) + 1.5
    logits /= 0.5
    assert gap(choice, logits) < 1e-3


def test_a_reply_follows_its_json_schema_and_then_ends(engine):
    schema = {"type": "object", "properties": {"size": {"enum": ["S", "L"]}}, "required": ["size"]}
    structured = {"json": schema | {"additionalProperties": False}}
    # On vLLM, a random model would wander in the white space that JSON allows, so it is steered away from that.
    useful = engine.tokenizer.convert_tokens_to_ids(list('{}":sizeSL'))
    built_in = engine.http.get("/version").json()["version"].startswith("forgeway")
    bias = None if built_in else dict.fromkeys(useful, 50)
    choice = engine.choice(structured_outputs=structured, max_tokens=64, logit_bias=bias)
    assert json.loads(choice["text"]) in [{"size": "S"}, {"size": "L"}]
    assert choice["finish_reason"] == "stop"


def test_a_seed_repeats_and_no_seed_does_not(engine):
    assert engine.choice(seed=7)["token_ids"] == engine.choice(seed=7)["token_ids"]
    assert engine.choice(seed=7)["token_ids"] != engine.choice(seed=8)["token_ids"]
    assert engine.choice(seed=None)["token_ids"] != engine.choice(seed=None)["token_ids"]


def test_the_likeliest_tokens_come_with_the_sampled_one(engine):
    choice = engine.choice(max_tokens=1, logprobs=3, return_tokens_as_token_ids=True)
    logprobs = engine.logits(PROMPT, choice["token_ids"])[0].log_softmax(-1)
    tokens = choice["token_ids"] + logprobs.topk(3).indices.tolist()
    expected = {f"token_id:{token}": logprobs[token].item() for token in tokens}
    assert choice["logprobs"]["top_logprobs"] == [pytest.approx(expected, abs=1e-3)]


def test_prompt_logprobs_ignore_temperature_and_the_cache(engine, adapter):
    prompt = list(range(2000, 2600))
    engine.choice(model=adapter, prompt=prompt, max_tokens=1)
    first, *scores = engine.choice(model=adapter, prompt=prompt, prompt_logprobs=0, temperature=0.5)["prompt_logprobs"]
    expected = engine.logits(prompt[:1], prompt[1:], adapter).log_softmax(-1)[range(599), prompt[1:]]
    assert first is None
    scored = [score[str(token)]["logprob"] for score, token in zip(scores, prompt[1:], strict=True)]
    assert scored == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_end_of_turn_is_in_the_ids_but_not_in_the_text(engine):
    choice = engine.choice(structured_outputs={"choice": ["a"]})
    assert choice["token_ids"] == [*engine.tokenizer.encode("a"), EOS]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("a", "stop", None)


def test_a_stop_token_is_in_the_ids_but_not_in_the_text(engine):
    tokens = engine.choice()["token_ids"][:4]
    choice = engine.choice(stop_token_ids=tokens[-1:])
    assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == (tokens, "stop", tokens[-1])
    assert choice["text"] == engine.tokenizer.decode(tokens[:-1])


def test_a_stop_string_across_two_tokens_cuts_only_the_text(engine):
    free = engine.choice()
    boundary = len(engine.tokenizer.decode(free["token_ids"][:4]))
    stop = free["text"][boundary - 2 : boundary + 1]
    with engine.stream(stop=[stop]) as chunks:
        streamed = joined(chunks)
    for choice in (streamed, engine.choice(stop=stop)):
        assert (choice["text"], choice["token_ids"]) == (free["text"][: boundary - 2], free["token_ids"][:5])
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)


def test_max_tokens_is_clamped_to_the_context(engine):
    choice = engine.choice(prompt=[500] * (CONTEXT - 3), max_tokens=100)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (3, "length")


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"prompt": [500] * CONTEXT}, 400, "tokens"),
        ({"prompt": [500] * (CONTEXT + 1), "stream": True}, 400, str(CONTEXT)),
        ({"prompt": [10**6]}, 400, "out of vocabulary"),
        ({"prompt": []}, 400, "prompt"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": "many"}, 400, "max_tokens"),
        ({"model": "nobody"}, 404, "nobody"),
    ],
)
def test_a_bad_request_gets_an_error_that_names_the_cause(engine, fields, status, named):
    response = engine.post(**fields)
    assert response.status_code == response.json()["error"]["code"] == status
    assert named in response.json()["error"]["message"]


def test_unknown_fields_are_ignored_and_priority_is_taken(engine):
    assert engine.choice(novelty=1, priority=-3)["token_ids"] == engine.choice()["token_ids"]


def test_a_prefix_is_reused_only_under_the_same_adapter_and_salt(engine, adapter):
    # Without batching the built-in engine has no prefix cache, and its log says why.
    assert "one request at a time" not in engine.log.read_text()
    hits = engine.metric("prefix_cache_hits_total")
    assert engine.cached(prompt=LONG_PROMPT, cache_salt="a") == 0
    assert 256 <= (cached := engine.cached(prompt=[*LONG_PROMPT, 9], cache_salt="a")) <= 300
    assert engine.cached(prompt=LONG_PROMPT, cache_salt="b") == 0
    assert engine.cached(prompt=LONG_PROMPT, cache_salt="a", model=adapter) == 0
    assert engine.metric("prefix_cache_hits_total") == hits + cached
    assert engine.metric("prefix_cache_queries_total") > 1200


def test_resetting_the_cache_empties_it(engine):
    engine.choice(prompt=LONG_PROMPT)
    assert engine.http.post("/reset_prefix_cache").json() == {"success": True}
    assert engine.cached(prompt=LONG_PROMPT) == 0


def test_requests_on_several_versions_run_together_and_each_keeps_its_own(engine, adapter):
    models = [engine.base, adapter, engine.load_adapter(seed=2)] * 4

    def ask(index):
        return engine.choice(model=models[index], prompt=LONG_PROMPT[: 140 + index // 2], seed=index, max_tokens=16)

    with ThreadPoolExecutor(len(models)) as threads:
        choices = list(threads.map(ask, range(len(models))))
    assert max(engine.gap(choice, model) for choice, model in zip(choices, models, strict=True)) < 1e-3


def test_loading_and_unloading_adapters_leaves_a_running_reply_unchanged(engine, adapter):
    name, unused = engine.load_adapter(seed=3), engine.folder.parent / adapter
    with engine.stream(model=name, max_tokens=200, ignore_eos=True) as chunks:
        first = next(chunks)
        engine.http.post("/v1/unload_lora_adapter", json={"lora_name": name}).raise_for_status()
        engine.http.post("/v1/load_lora_adapter", json={"lora_name": "b", "lora_path": str(unused)}).raise_for_status()
        assert engine.post(model=name).status_code == 404
        choice = joined([first, *chunks])
    assert len(choice["token_ids"]) == 200
    assert engine.gap(choice, name) < 1e-3


def test_a_taken_name_a_missing_folder_and_an_unknown_adapter_are_refused(engine, adapter):
    def status(route, **body):
        return engine.http.post(f"/v1/{route}_lora_adapter", json=body).status_code

    assert status("load", lora_name=adapter, lora_path=str(engine.folder.parent / adapter)) == 400
    assert status("load", lora_name="new", lora_path=str(engine.folder / "missing")) == 404
    assert status("unload", lora_name="new") == 404


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_aborts_its_request(engine, stream):
    before = engine.metric("generation_tokens_total")
    with pytest.raises(httpx.ReadTimeout) if not stream else engine.stream(max_tokens=1000, ignore_eos=True) as chunks:
        if stream:
            next(chunks)
        else:
            engine.http.post("/v1/completions", json=engine.body(max_tokens=1000, ignore_eos=True), timeout=0.1)
    engine.http.post("/pause?mode=wait").raise_for_status()
    engine.http.post("/resume").raise_for_status()
    assert engine.metric("generation_tokens_total") - before < 1000


def test_pausing_aborts_by_default_and_says_so(engine):
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(engine.choice, max_tokens=1000, ignore_eos=True)
        engine.wait_for_running(1)
        engine.http.post("/pause").raise_for_status()
        engine.http.post("/resume").raise_for_status()
    assert reply.result()["finish_reason"] == "abort"


def test_a_request_that_comes_during_a_pause_waits_for_the_resume(engine):
    with ThreadPoolExecutor() as threads:
        engine.http.post("/pause?mode=wait").raise_for_status()
        reply = threads.submit(engine.choice, max_tokens=1)
        time.sleep(0.3)
        waited = not reply.done()
        engine.http.post("/resume").raise_for_status()
    assert waited
    assert reply.result()["finish_reason"] == "length"


def test_a_full_weight_swap_drains_the_old_weights_and_then_serves_only_the_new(engine):
    folder = save_tiny_llama(engine.folder.parent / "v2", seed=2)
    engine.references["v2"] = AutoModelForCausalLM.from_pretrained(folder)
    try:
        with engine.stream(prompt=LONG_PROMPT, max_tokens=100, ignore_eos=True) as chunks:
            first = next(chunks)
            engine.swap(folder)
            old = joined([first, *chunks])
        assert len(old["token_ids"]) == 100
        assert engine.gap(old) < 1e-3
        assert engine.gap(engine.choice(prompt=LONG_PROMPT), "v2") < 1e-3
        assert engine.http.get("/weight_info").json() == {"weight_version": "v2"}
    finally:
        engine.swap(engine.folder)


def test_a_reply_that_is_kept_through_a_swap_goes_on_with_the_new_weights_and_says_from_where(engine):
    folder = save_tiny_llama(engine.folder.parent / "v3", seed=3)
    engine.references["v3"] = AutoModelForCausalLM.from_pretrained(folder)
    try:
        events = engine.generate(LONG_PROMPT, stream=True, max_tokens=200, ignore_eos=True, seed=None)
        first = next(events)
        engine.swap(folder, "keep")
        parts = [event["choices"][0] for event in (first, *events)]
    finally:
        engine.swap(engine.folder)
    ids = [token for part in parts for token in part["token_ids"]]
    logprobs = [entry["logprob"] for part in parts for entry in part["logprobs"]["content"]]
    old, new = parts[-1]["weight_versions"]
    assert (old["start"], old["end"], new["end"], new["version"]) == (0, new["start"], 200, "v3")
    for model, span in ((engine.base, slice(old["end"])), ("v3", slice(old["end"], None))):
        sampled = {"token_ids": ids[span], "logprobs": {"token_logprobs": logprobs[span]}}
        assert gap(sampled, engine.logits(LONG_PROMPT, ids, model)[span]) < 1e-3
