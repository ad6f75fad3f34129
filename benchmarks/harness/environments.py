"""An environment of its own for each peer, and the C programs, made on first use."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from harness import CannotMeasure
from harness.process import say

HOME = Path(os.environ.get("LLM_USERS_BENCH_DIR") or "~/.cache/llm-users-bench").expanduser().absolute()
_PYTHON = "3.12"


def _call(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise CannotMeasure(f"`{' '.join(map(str, command))}` failed:\n{done.stderr[-2000:]}")


@cache
def _uv():
    if found := shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv"):
        return found
    _call(sys.executable, "-m", "venv", HOME / "uv")
    _call(HOME / "uv/bin/pip", "install", "uv")
    return HOME / "uv/bin/uv"


def _python():
    """uv finds or fetches a version by itself, but does not see those that pyenv has not activated."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or "~/.pyenv").expanduser()
    return min(pyenv.glob(f"versions/{_PYTHON}.*/bin/python"), default=_PYTHON)


def install(name, requirements, program):
    """Gives the path of `program`, which is a script of the environment or a file inside a package."""
    folder, wanted = HOME / name, " ".join(requirements)
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        say(f"Installing {wanted} into {folder}, once.")
        _call(_uv(), "venv", "--allow-existing", "--python", _python(), folder)
        _call(_uv(), "pip", "install", "--compile-bytecode", "--python", folder / "bin/python", *requirements)
        stamp.write_text(wanted)
    script = folder / "bin" / program
    return script if script.exists() else next(folder.glob(f"lib/*/site-packages/*/{program}"))


@cache
def compiled(name, *libraries):
    """The program made of one of the C files here."""
    HOME.mkdir(parents=True, exist_ok=True)
    try:
        _call("cc", "-O2", "-o", HOME / name, Path(__file__).with_name(f"{name}.c"), *libraries)
    except (OSError, CannotMeasure) as error:
        raise CannotMeasure(
            f"Cannot compile {name}.c, which needs cc, libssl-dev and glibc 2.35: {error}"
        ) from None
    return HOME / name
