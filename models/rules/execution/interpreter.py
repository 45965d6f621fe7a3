"""The Python that runs in the sandbox: the server's own with no packages, or another with all of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from rewardserve.models.core.errors import LoadError

_DESCRIBE = """
import json, os, site, sys, sysconfig
assert sys.version_info >= (3, 10), "it is older than 3.10"
folders = [folder for folder in site.getsitepackages() if os.path.isdir(folder)]
paths = os.path.realpath(sys.executable), sysconfig.get_path("stdlib"), sys.base_prefix
print(json.dumps(["%d.%d" % sys.version_info[:2], *paths, folders]))
"""
_COMPILE = """
import json, marshal, sys
modules = [(name, compile(source, "<harness>", "exec")) for name, source in json.load(sys.stdin)]
sys.stdout.buffer.write(marshal.dumps(modules))
"""
_SECONDS = 60
_FILES_AT_ONCE = 500


class Interpreter:
    """Where a Python's files are, and how a sandbox shows them."""

    def __init__(self, chosen: str | None) -> None:
        """Asks the interpreter about itself. Raises LoadError."""
        self._name = chosen or sys.executable
        if (command := shutil.which(os.path.expanduser(self._name))) is None:
            raise LoadError(f"interpreter must be a Python program, such as venv/bin/python, not {chosen!r}")
        self._command = command
        try:
            self._version, self._executable, stdlib, self._home, folders = json.loads(self._ask(_DESCRIBE))
        except ValueError:
            raise LoadError(f"the interpreter {self._name} does not answer as Python would") from None
        self._stdlib = Path(stdlib)
        self._packages = [*dict.fromkeys(map(os.path.realpath, folders))] if chosen else []
        self.modules = frozenset(module.name for module in iter_modules(self._packages))
        """The names that can be imported besides the standard library's."""

    def identity(self) -> dict[str, Any]:
        packages = sorted(f"{each.name}=={each.version}" for each in distributions(path=self._packages))
        return {"python": self._version, **({"packages": packages} if packages else {})}

    def compiled(self, sources: Sequence[tuple[str, str]]) -> bytes:
        """Compiles named modules once, for every run, to this interpreter's own bytecode."""
        return self._ask(_COMPILE, json.dumps(sources).encode())

    def arguments(self) -> list[str]:
        """Builds bubblewrap's arguments that mount this Python, and run it on the text that follows."""
        libraries = self._shared_libraries()
        # Packages get a place of their own, as the solution could rename the folders of one under /tmp.
        packages = {f"/packages/{index}": folder for index, folder in enumerate(self._packages)}
        shown = {
            self._executable: self._executable,
            str(self._stdlib): str(self._stdlib),
            **libraries,
            **packages,
        }
        arguments = []
        # Left to itself, bubblewrap makes these folders for their owner alone.
        for folder in sorted({parent for path in shown for parent in Path(path).parents} - {Path("/")}):
            arguments += ["--dir", str(folder)]
        for path, source in shown.items():
            arguments += ["--ro-bind", source, path]
        for hidden in map(str, self._stdlib.glob("*-packages")):
            arguments += ["--tmpfs", hidden, "--remount-ro", hidden]
        environment = {
            "LD_LIBRARY_PATH": os.pathsep.join(dict.fromkeys(map(os.path.dirname, libraries))),
            "PYTHONHOME": self._home,
            "PYTHONHASHSEED": "0",
            "MALLOC_ARENA_MAX": "1",  # Each thread would otherwise reserve 64 MB of the address space.
        }
        if packages:  # A thread for each core would pass the limits on threads and memory.
            environment |= {"PYTHONPATH": os.pathsep.join(packages), "OMP_NUM_THREADS": "1"}
        for name, value in environment.items():
            arguments += ["--setenv", name, value]
        options = ["-SsBu", "-X", "utf8", "-X", "int_max_str_digits=0", "-c"]
        return [*arguments, "--remount-ro", "/", self._executable, *options]

    def _shared_libraries(self) -> dict[str, str]:
        """Finds the real file behind each path that the binaries load from outside the packages."""
        extensions = [file for folder in self._packages for file in Path(folder).rglob("*.so")]
        binaries = [self._executable, *self._stdlib.glob("lib-dynload/*.so"), *extensions]
        listing = ""
        for start in range(0, len(binaries), _FILES_AT_ONCE):
            command = ["ldd", *binaries[start : start + _FILES_AT_ONCE]]
            listing += subprocess.run(command, capture_output=True, text=True, check=False).stdout
        paths = map(os.path.normpath, re.findall(r"^\s+(?:\S+ => )?(/.*) \(0x", listing, re.MULTILINE))
        inside = tuple(folder + os.sep for folder in self._packages)
        return {path: os.path.realpath(path) for path in paths if not path.startswith(inside)}

    def _ask(self, program: str, given: bytes = b"") -> bytes:
        command = [self._command, "-I", "-c", program]
        try:
            return subprocess.run(
                command, input=given, capture_output=True, timeout=_SECONDS, check=True
            ).stdout
        except (OSError, subprocess.SubprocessError) as error:
            said = (
                (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().rpartition("\n")[2]
            )
            why = said or type(error).__name__
            raise LoadError(f"the interpreter {self._name} cannot be used: {why}") from None
