"""The installed package's rl-plot, rl-sweep and so on. setup.py puts this beside its `source`."""

import functools
import importlib
import re
import sys
from pathlib import Path


def run_tool(name: str) -> int:
    sys.path.insert(0, str(Path(__file__).with_name("source")))
    tool = importlib.import_module(f"tools.{name}")
    tool.__doc__ = re.sub(r"python tools/(\w+)\.py", r"rl-\1", tool.__doc__ or "")  # for --help
    return int(tool.main())


bundle = functools.partial(run_tool, "bundle")
exercise = functools.partial(run_tool, "exercise")
export = functools.partial(run_tool, "export")
plot = functools.partial(run_tool, "plot")
sweep = functools.partial(run_tool, "sweep")
watch = functools.partial(run_tool, "watch")
