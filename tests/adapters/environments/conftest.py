"""One running Forgeway, with a tiny model and a real trainer, that every environment's command finds."""

import pytest

from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import Gateway, Process


@pytest.fixture(scope="session")
def _stack(loopback_only, new_settings):
    from tests.support.training import save_byte_model

    model = save_byte_model(new_settings().home / "model", max_position_embeddings=8192)
    with ScriptedEngine(model=model) as engine:
        train = {"train.groups_per_step": 1, "train.learning_rate": 3e-3}
        settings = new_settings({"model": model, "engine.urls": [engine.url], **train})
        with Process(settings, "trainer"), Gateway(settings, engine).start() as gateway:
            yield gateway


@pytest.fixture
def stack(_stack):
    _stack.engine._replies.clear()
    _stack.engine.script = lambda body: "ok"
    return _stack
