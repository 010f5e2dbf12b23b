"""A sandbox backend for Harbor that needs no Docker. Its root is an empty folder with this machine's programs.

It ignores the task's Dockerfile, and is not hardened: it is only for the tests' scripted commands.
"""

import asyncio
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult

SYSTEM_FOLDERS = ("/usr", "/bin", "/lib", "/lib64", "/etc")


class Bubblewrap(BaseEnvironment):
    @staticmethod
    def type():
        return "bubblewrap"

    def _validate_definition(self):
        pass

    async def start(self, force_build):
        self.root = Path(tempfile.mkdtemp(prefix="harbor-sandbox-"))
        for folder in ("app", "tmp", "logs/agent", "logs/verifier", "logs/artifacts"):
            (self.root / folder).mkdir(parents=True)

    async def stop(self, delete):
        # The sandbox has no process namespace, so that tmux outlives the command that starts it. This /tmp is its own.
        await self.exec("tmux kill-server")
        shutil.rmtree(self.root)

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        mounts = [word for folder in SYSTEM_FOLDERS for word in ("--ro-bind-try", folder, folder)]
        line = ["bwrap", "--bind", self.root, "/", *mounts, "--dev", "/dev", "--chdir", cwd or "/app"]
        done = await asyncio.to_thread(
            subprocess.run,
            [*line, "--cap-drop", "ALL", "bash", "-c", command],
            env={"PATH": os.defpath, "HOME": "/tmp", "LANG": "C.UTF-8", **(self._merge_env(env) or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout_sec,
        )
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.returncode)

    async def upload_file(self, source_path, target_path):
        shutil.copy(source_path, self._outside(target_path))

    async def upload_dir(self, source_dir, target_dir):
        shutil.copytree(source_dir, self._outside(target_dir), dirs_exist_ok=True)

    async def download_file(self, source_path, target_path):
        shutil.copy(self._outside(source_path), target_path)

    async def download_dir(self, source_dir, target_dir):
        shutil.copytree(self._outside(source_dir), target_dir, dirs_exist_ok=True)

    def _outside(self, path):
        return self.root / str(path).lstrip("/")
