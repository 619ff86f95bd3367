"""Running a job in a new process, on a clock that starts before Python does."""

import importlib
import json
import os
import subprocess
import sys
import time

from benchmarks.harness import ROOT

# No compiled programs are inherited. Python's bytecode is cached, as pip leaves it.
_DROPPED = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def run(*command):
    """The output of a command, and a record of its wall time and peak memory."""
    environment = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    peak_mb = usage.ru_maxrss * _BYTES_PER_RSS_UNIT / 1e6
    return output, {"seconds": time.perf_counter() - started, "peak_mb": peak_mb}


def call(function, *arguments, python=sys.executable):
    """The same record, joined to the dict that `function`, a "module.name", returns."""
    output, record = run(python, "-m", "benchmarks.cold", function, json.dumps(arguments))
    return json.loads(output.splitlines()[-1]) | record


if __name__ == "__main__":
    module, _, name = sys.argv[1].rpartition(".")
    print(json.dumps(getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))))
