"""Compiles the optional C reader. Where that cannot be done, the package installs without it."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = "llm_users/clients/native/module.c"
LIBRARY = "llm_users/clients/_reader.abi3.so"


class CompileReader(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = TemporaryDirectory()
        if sys.platform != "linux":
            return  # It serves the kernel's receive times, which only Linux gives.
        editable = version == "editable"
        library = Path(self.root, LIBRARY) if editable else Path(self._folder.name, "reader.so")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        flags = ["-O2", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
        try:
            subprocess.run([*compiler, *flags, SOURCE, "-o", library], cwd=self.root, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The C reader did not compile, so Python will read: {error}")
            return
        if not editable:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
            build_data["force_include"][str(library)] = LIBRARY

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
