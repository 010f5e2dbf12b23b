"""`forgeway doctor`."""

import json
from collections.abc import Awaitable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import typer

from forgeway.commands import options
from forgeway.commands.terminal import printable
from forgeway.errors import ForgewayError
from forgeway.pool import NoDatabase, NoExperiment, VersionState, open_pool
from forgeway.settings import Settings
from forgeway.types import Version

from ..engines import probes
from ..engines.addresses import read_addresses
from ..engines.client import EngineClient, EngineError, open_session
from ..engines.swaps import weight_swap
from ..routing_replay import route_need
from ..text import Codec
from .canary import canary
from .checks import CheckFailed, EngineChecks
from .plan import Cards, Cluster, plan
from .plan.cards import GIB, VLLM_MEMORY_SHARE


@dataclass
class Report:
    quiet: bool = False
    trained: bool = False
    """Until a version is trained, the gateway serves calls even from a faulty engine, so a fault is only a warning."""
    from_0_1: bool = False
    """Whether release 0.1 created the experiment, which decides its tool format."""
    lines: list[dict[str, str]] = field(default_factory=list)

    def add(self, check: str, result: str, text: str) -> None:
        self.lines.append({"check": check, "result": result, "text": text})
        if not self.quiet:
            print(printable(f"{result:<9}{check:<14}{text}"), flush=True)

    async def run(self, check: str, url: str, checking: Awaitable[str], *, severity: str | None = None) -> None:
        severity = severity or ("failed" if self.trained else "warning")
        try:
            self.add(check, "ok", f"engine {url} {await checking}")
        except (CheckFailed, weight_swap.LoadFailed) as finding:
            self.add(check, severity, f"engine {url} {finding}")
        except EngineError as error:
            fix = "start it as `forgeway engine --print-vllm-command` prints"
            self.add(check, severity, f"engine {url} {error}; {fix}")

    def count(self, result: str) -> int:
        return sum(line["result"] == result for line in self.lines)


def _planning(text: str, **details: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Planning a run", **details)


@options.shared(options.MODEL, *options.POOL, options.ENGINE_URL)
async def doctor(
    flags: options.Flags,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 after a warning too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    engine_gpus: Annotated[str | None, _planning("One engine's cards, as in 4x80.", metavar="COUNTxGIB")] = None,
    trainer_gpus: Annotated[str | None, _planning("All the trainer's cards.", metavar="COUNTxGIB")] = None,
    context: Annotated[
        int | None, _planning("The longest call, in tokens, if not the model's limit.", min=1, max=10**9)
    ] = None,
    engine_memory_fraction: Annotated[
        float, _planning("vLLM's --gpu-memory-utilization.", min=0.01, max=1)
    ] = VLLM_MEMORY_SHARE,
    host_memory: Annotated[int | None, _planning("GiB of host memory for each of the trainer's cards.", min=1)] = None,
) -> None:
    """Check the model, the database and every engine, and say how to fix each problem. Safe during a run.

    With --engine-gpus or --trainer-gpus, calculate instead whether a run would fit those cards.

    Example:
      forgeway doctor --engine-url http://gpu-1:8000
      forgeway doctor --model Qwen/Qwen3-8B --engine-gpus 1x80 --trainer-gpus 2x80 --context 32768
    """
    report = Report(quiet=as_json)
    cluster = Cluster(
        engine=None if engine_gpus is None else Cards.parse(engine_gpus, "--engine-gpus"),
        engine_share=engine_memory_fraction,
        trainer=None if trainer_gpus is None else Cards.parse(trainer_gpus, "--trainer-gpus"),
        host_memory=host_memory and host_memory * GIB,
        context=context,
    )
    if cluster.engine or cluster.trainer:
        for finding in plan(flags.load(), cluster):
            report.add(*finding)
    elif cluster != Cluster():
        raise ForgewayError("a plan needs cards; add --engine-gpus or --trainer-gpus, as in --trainer-gpus 8x80")
    else:
        await examine(flags.load(), report)
    failed, warnings = report.count("failed"), report.count("warning")
    summary = f"\n{report.count('ok')} ok, {warnings} with a warning, {failed} failed"
    print(json.dumps(report.lines, indent=2) if as_json else summary)
    if failed or (strict and warnings):
        raise typer.Exit(1)


async def examine(settings: Settings, report: Report, codec: Codec | None = None) -> None:
    live = await _check_database(settings, report)
    try:
        codec = codec or Codec.load(settings.model, template_kwargs=settings.gateway.chat_template_kwargs)
    except ForgewayError as error:
        report.add("model", "failed", str(error))
        return
    if report.from_0_1:
        codec = codec.with_formats_of_0_1()
    found = f"{settings.model} has a tokenizer and a chat template; replies are read as {codec.format}"
    report.add("model", "ok", found)
    roles = read_addresses(settings.engine)
    if not roles:
        report.add("engine", "failed", "no engine is listed; add one to engine.urls_file")
    async with open_session() as http:
        engines = [engine for url in roles if (engine := await _connect(url, http, settings, codec, report))]
        with ExitStack() as stack:
            folder = None
            try:
                folder = stack.enter_context(canary(settings)) if engines and settings.train.lora_rank else None
            except ForgewayError as error:
                report.add("adapter", "warning", str(error))
            for engine in engines:
                await _check_engine(engine, folder, live, report)
        decoders = [engine for engine in engines if roles[engine.client.url] == "decode"]
        for engine in engines:
            url = engine.client.url
            if settings.engine.shared_cache and engine is not engines[0]:
                await report.run("shared cache", url, engine.shared_cache(engines[0]))
            if decoders and roles[url] == "prefill":
                await report.run("prefill", url, engine.kv_transfer(decoders[0]))


async def _check_database(settings: Settings, report: Report) -> Version | None:
    try:
        async with open_pool(settings, create=False) as pool:
            live, newest = await pool.versions.live(), await pool.versions.newest()
            report.trained = newest.version > 0 or newest.probe is not None
            report.from_0_1 = await pool.experiment.is_from_0_1()
            report.add("database", "ok", f"{pool.address} answers; version {live.version} is live")
            if newest.state == VersionState.FAILED:
                problem = await pool.versions.problem(newest.version)
                report.add("version", "failed", f"version {newest.version} is not served: {problem}")
            return live
    except NoDatabase:
        report.add("database", "ok", f"there is none yet; the first start makes one in {settings.home}")
    except NoExperiment:
        report.add("database", "ok", f"it answers; the first start makes the experiment {settings.experiment!r}")
    except ForgewayError as error:
        report.add("database", "failed", str(error))
    return None


async def _connect(
    url: str, http: aiohttp.ClientSession, settings: Settings, codec: Codec, report: Report
) -> EngineChecks | None:
    client = EngineClient(url, http, settings.engine)
    try:
        base, adapters = await probes.read_models(client, settings.model)
        label = await client.weight_label()
    except EngineError as error:
        if settings.engine.built_in and error.unsent:
            report.add("engine", "warning", "the built-in engine is not running; `forgeway up` starts it")
        else:
            report.add("engine", "failed", f"engine {url} {probes.explain_outage(error, settings.engine)}")
        return None
    if str(label).startswith(weight_swap.UNVERIFIED_LABEL):
        report.add("engine", "warning", f"engine {url} is in the middle of a swap, which a gateway ends; try again")
        return None
    return EngineChecks(client, base, adapters, label, settings, codec)


async def _check_engine(engine: EngineChecks, canary_folder: Path | None, live: Version | None, report: Report) -> None:
    url, train = engine.client.url, engine.settings.train
    await report.run("engine", url, engine.model())
    await report.run("token ids", url, engine.token_ids())
    await report.run("logprobs", url, engine.logprobs())
    await report.run("tokenizer", url, engine.tokenizer())
    await report.run("speculation", url, engine.speculation())
    await report.run("cache", url, engine.cache())
    if canary_folder:
        await report.run("adapter", url, engine.adapter(canary_folder))
    if not train.lora_rank:
        await report.run("swaps", url, engine.swap_routes())
    need = route_need(engine.settings, from_0_1=report.from_0_1)
    if need != "none":
        await report.run("routes", url, engine.routes(), severity="failed" if need == "required" else "warning")
    if live and live.probe:
        await report.run("version", url, engine.version(live))
    if train.draft_model:
        await report.run("draft", url, engine.draft())
