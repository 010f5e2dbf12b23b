"""Runs the database, the engine, the gateway and the trainer on one machine, and restarts those that crash. Private.

Invariants:
- Every child gets exactly the parent's settings, including those from flags and `--set`.
- Nothing that was started is left running, however the parent ends.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console

from ..errors import ForgewayError
from ..home import admin_key, local_url, make_home
from ..hub import loading
from ..logs import is_error_line
from ..pool import EmbeddedPostgres
from ..settings import Settings, as_environment
from .children import Child
from .open_files import USUAL_LIMIT, allow_open_files
from .ports import free_port, listen

ENGINE_SECONDS = 10
"""How long an external engine has to answer at startup."""
STOP_SECONDS = 15
MAX_STARTS_PER_MINUTE = 3

OnLine = Callable[[str], None]


class Stack:
    def __init__(
        self, settings: Settings, postgres: EmbeddedPostgres | None, on_log: OnLine, on_problem: OnLine
    ) -> None:
        self.settings = settings
        self.url = local_url(settings)
        self.admin_key = admin_key(settings)
        self.children: dict[str, Child] = {}
        self._postgres = postgres
        self._on_log = on_log
        self._on_problem = on_problem
        self._ready = False
        self._training_done = False

    def check(self) -> None:
        """Forward the logs, restart what has crashed, and raise what a restart cannot fix. Call it regularly."""
        if self._postgres:
            self._postgres.ensure_running()
        for child in self.children.values():
            exit_code = child.process.poll()
            for line in child.new_log_lines():
                forward = self._on_problem if is_error_line(line) else self._on_log
                forward(line)
            if exit_code is None:
                continue
            if child.command == "trainer" and exit_code == 0 and not self._trainer_stopped_early():
                continue
            self._restart(child)

    def _restart(self, child: Child) -> None:
        if error := child.reap(0):
            raise ForgewayError(error)
        recent_starts = sum(time.monotonic() - started < 60 for started in child.start_times)
        if not self._ready or recent_starts > MAX_STARTS_PER_MINUTE:
            raise ForgewayError(f"{child.describe_crash()}; see {child.log}")
        self._on_problem(f"{child.describe_crash()}; starting it again")
        child.start()

    def _trainer_stopped_early(self) -> bool:
        """A trainer exits with 0 at `train.max_steps`, but also on SIGTERM. False until the gateway can say which."""
        if self._training_done or (status := self._status()) is None:
            return False
        max_steps = self.settings.train.max_steps
        self._training_done = max_steps is not None and status["step"] >= max_steps
        return not self._training_done

    def _status(self) -> dict[str, Any] | None:
        answer = self._get("/api/status")
        return answer.json() if answer and answer.is_success else None

    def _get(self, path: str) -> httpx.Response | None:
        headers = {"authorization": f"Bearer {self.admin_key}"}
        try:
            # This is plain HTTP, and `verify=False` saves loading the certificates on every call.
            return httpx.get(self.url + path, headers=headers, timeout=2, trust_env=False, verify=False)
        except httpx.TransportError:
            return None

    def start(self, commands: list[str]) -> None:
        environment = _environment(self.settings)
        if "engine" in commands and "trainer" in commands:
            # The two share the cores. Threads that spin while they wait would take them from the other's work.
            environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        self.settings.logs_dir.mkdir(parents=True, exist_ok=True)
        for command in commands:
            self.children[command] = Child(command, environment, self.settings.logs_dir)

    def wait_until_ready(self) -> None:
        unhealthy_since = None
        while not self._ready:
            time.sleep(0.2)
            self.check()
            health = self._get("/health")
            if health is None or (status := self._status()) is None:
                continue
            trainer_running = any(process["role"] == "trainer" for process in status["processes"])
            if status["lineage"] and not status["lineage"]["copied"]:
                if not trainer_running and "trainer" not in self.children:
                    self._copy_start()
                continue
            trainer_ready = trainer_running or self._training_done or "trainer" not in self.children
            self._ready = health.is_success and trainer_ready
            if not health.is_success and "engine" not in self.children:
                unhealthy_since = unhealthy_since or time.monotonic()
                if time.monotonic() - unhealthy_since > ENGINE_SECONDS:
                    raise ForgewayError(status["waiting_for"])

    def _copy_start(self) -> None:
        """Only a trainer can make version 0 from `train.init_from`. This one takes no step, and then exits."""
        no_steps = self.settings.model_copy(update={"train": self.settings.train.model_copy(update={"max_steps": 0})})
        self.children["trainer"] = Child("trainer", _environment(no_steps), self.settings.logs_dir)
        self._training_done = True

    def stop(self) -> None:
        """The engine goes last, as the gateway's calls in flight still need it."""
        for names in (("trainer", "gateway"), ("engine",)):
            children = [self.children[name] for name in names if name in self.children]
            for child in children:
                child.process.terminate()
            for child in children:
                child.reap(STOP_SECONDS)


@contextmanager
def running(
    settings: Settings, *, trainer: bool = True, on_log: OnLine = lambda _: None, on_problem: OnLine | None = None
) -> Iterator[Stack]:
    """Starts the stack, and yields once it can serve calls.

    `on_log` gets the children's log lines. If `on_problem` is given, it gets the logged errors and the restarts instead.
    """
    commands, packages = ["gateway"], ["fastapi", "transformers"]
    if settings.engine.built_in:
        commands.append("engine")
        packages.append("torch")
    if trainer:
        commands.append("trainer")
        packages += ["torch", "peft"]
    for package in packages:
        if find_spec(package) is None:
            raise ModuleNotFoundError(name=package)
    allow_open_files(USUAL_LIMIT)
    listen(settings.gateway.host, settings.gateway.port, setting="gateway.port").close()
    settings = _with_engine_port(settings)
    make_home(settings.home)
    _download(settings.model, weights="torch" in packages)
    with ExitStack() as cleanup:
        cleanup.enter_context(_exiting_on_signals())
        # In a notebook, rich would ask for a library of widgets.
        with Console(stderr=True, force_jupyter=False).status(f"Starting the {', '.join(commands)} and database"):
            postgres = None if settings.database_url else cleanup.enter_context(EmbeddedPostgres(settings.home))
            stack = Stack(settings, postgres, on_log, on_problem or on_log)
            cleanup.callback(stack.stop)
            stack.start(commands)
            stack.wait_until_ready()
        yield stack


def _environment(settings: Settings) -> dict[str, str]:
    return {**os.environ, **as_environment(settings), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def _with_engine_port(settings: Settings) -> Settings:
    """Only our own gateway calls the built-in engine, so any port will do if the usual one is taken."""
    try:
        if settings.engine.built_in:
            listen("127.0.0.1", settings.engine.port, setting="engine.port").close()
    except ForgewayError:
        return settings.model_copy(update={"engine": settings.engine.model_copy(update={"port": free_port()})})
    return settings


def _download(model: str, *, weights: bool) -> None:
    """The parent downloads the model, so that the user sees the progress and each child finds it in the cache."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    names = ["model.safetensors", "model.safetensors.index.json"] if weights else ["tokenizer_config.json"]
    with loading(model):
        if Path(model).is_dir() or any(isinstance(try_to_load_from_cache(model, name), str) for name in names):
            return
        patterns = ["*.json", "*.jinja", "*.txt", "*.model", *(["model*.safetensors"] if weights else [])]
        snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"])


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """SIGTERM and a closed terminal unwind the stack as Ctrl-C does."""
    in_main_thread = threading.current_thread() is threading.main_thread()  # no other thread may set handlers
    numbers = (signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    unhandled = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
