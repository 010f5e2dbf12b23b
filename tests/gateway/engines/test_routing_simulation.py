import json
import random

from benchmarks.routing import POLICIES, measure, read_episodes


def test_with_a_slow_engine_cost_routing_beats_the_others_on_prefill_and_latency_together(tmp_path):
    draw = random.Random(0)

    def says(role, words):
        return {"role": role, "content": " ".join(draw.choices(["red", "fox", "jumps", "over", "dogs"], k=words))}

    system = says("system", 500)
    turns = [
        [m for _ in range(draw.randint(3, 9)) for m in (says("user", 300), says("assistant", 30))] for _ in range(64)
    ]
    rows = [{"task_id": number // 4, "traj": [system, *later]} for number, later in enumerate(turns)]
    (tmp_path / "episodes.json").write_text(json.dumps(rows))
    episodes = read_episodes(tmp_path / "episodes.json")
    results = {policy: measure(episodes, policy, 1, slowness=(2, 1, 1, 1), agents=32) for policy in POLICIES}
    assert min(results, key=lambda policy: results[policy][0] * results[policy][1]) == "cost"
    assert results["cost"][0] < results["round robin"][0] / 2
