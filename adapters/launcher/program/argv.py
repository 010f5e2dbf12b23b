"""Turns the commands that a user typed into those that an episode runs.

Commands run in the episode's folder, so a program or script that lies in the user's folder needs its absolute path.

Invariant: only a path that is executed is rewritten. `rm -rf ./build` must never reach the user's own folder.
"""

import os
import re
import shlex
import shutil
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from forgeway.errors import ForgewayError

_PLACEHOLDER = re.compile(r"\{(prompt|prompt_file|episode|workdir)\}")
_INTERPRETER = re.compile(r"python[\d.]*|(ba|da|z)?sh|node|deno|bun|tsx|ruby|perl|php|Rscript|run|exec|source|env|nice")
_WRAPPER = re.compile(r"timeout|time|sudo|nohup|if|then|else|elif|while|until|do|!|\{|[\d.]+[smhd]?")
"""What may come before the program, with the duration that `timeout` takes."""
_SHELL_TOKEN = re.compile(r"""(?P<end>[;&|()\n]+)|[<>]+&?|(?:[^\s;&|()<>'"\\]|\\.|'[^']*'|"(?:\\.|[^"\\])*")+""", re.S)
"""What ends a simple command, a redirection, or one word with its quotes."""
_SCRIPT = re.compile(r"\.(py|sh|bash|[cm]?[jt]s|rb|pl|php|R|jar)$")
_ISOLATORS = re.compile(r"setpriv|sudo|doas|su|runuser|docker|podman|apptainer|singularity|bwrap|firejail|nsjail|ssh")


def fill_placeholders(arguments: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """In one pass, so that a prompt which itself holds `{workdir}` arrives as typed."""
    return [_PLACEHOLDER.sub(lambda found: values[found[1]], argument) for argument in arguments]


def resolve_programs(words: Sequence[str], start: Path) -> list[str]:
    """Gives each program or script that the command executes, and that lies under `start`, its absolute path."""
    return [
        str(start / word) if executed and _is_file(start / word) else word
        for word, executed in zip(words, _are_executed(words), strict=True)
    ]


def _are_executed(words: Sequence[str]) -> Iterator[bool]:
    """For each word of a simple command, whether it is a path that is run as a program or a script."""
    expects_program, after_interpreter = True, False
    for word in words:
        yield (expects_program and "/" in word) or after_interpreter
        is_flag_or_variable = word.startswith("-") or re.match(r"\w+=", word)
        if is_flag_or_variable or (expects_program and _WRAPPER.fullmatch(word)):
            continue
        sources_script = expects_program and word == "."
        after_interpreter = sources_script or bool(_INTERPRETER.fullmatch(word.rpartition("/")[2]))
        expects_program = False


def resolve_hook_programs(hook: str, start: Path) -> str:
    """`resolve_programs` for each simple command of a shell line. Everything else stays as it was written."""
    words: list[str] = []

    def rewrite(token: re.Match[str]) -> str:
        if token["end"]:
            words.clear()
            return token[0]
        try:
            words.append("".join(shlex.split(token[0])))
        except ValueError:
            return token[0]
        resolved = resolve_programs(words, start)[-1]
        return token[0] if resolved == words[-1] else shlex.quote(resolved)

    return _SHELL_TOKEN.sub(rewrite, hook)


def hook_files(hook: str) -> list[Path]:
    """The programs and scripts that a resolved hook names. Other files are left out, as the hook may write to them."""
    return [path for words in simple_commands(hook) for path in program_files(words)]


def simple_commands(hook: str) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for token in _SHELL_TOKEN.finditer(hook):
        if token["end"]:
            commands.append([])
        else:
            with suppress(ValueError):
                commands[-1].append("".join(shlex.split(token[0])))
    return [words for words in commands if words]


def program_files(words: Sequence[str]) -> list[Path]:
    """The programs and scripts that a resolved simple command names."""
    return [
        Path(word)
        for word, executed in zip(words, _are_executed(words), strict=True)
        if (executed or _SCRIPT.search(word)) and word.startswith("/") and _is_file(Path(word))
    ]


def scripts_among(files: Iterable[Path]) -> list[Path]:
    """The user's own files, as opposed to an installed program such as /usr/bin/python3."""
    return [path for path in files if path.parent.name != "bin" or _SCRIPT.search(path.name)]


def is_isolated(agent: Sequence[str]) -> bool:
    """Whether the command starts with a program that changes the user, or enters a container or another machine."""
    return bool(_ISOLATORS.fullmatch(Path(agent[0]).name))


def check_program(program: str, what: str, *, may_appear: bool) -> None:
    """`may_appear`: an earlier step of the episode could still put it in the episode's folder or on PATH."""
    if Path(program).is_absolute() and _is_file(Path(program)) and not os.access(program, os.X_OK):
        raise ForgewayError(f"{what} {program} is not executable; run `chmod +x` on it, or name its interpreter")
    if not may_appear and not _PLACEHOLDER.search(program) and not shutil.which(program, path=search_path()):
        raise ForgewayError(f"{what} {program} was not found; install it or give its path")


def search_path() -> str:
    """PATH and then Forgeway's own folder, so that `forgeway verify` is found even outside its virtual environment."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a word can be too long to be a name
        return False
