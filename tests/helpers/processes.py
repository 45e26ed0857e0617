"""Fresh interpreters, for checks of process-wide state and of what may crash or hang."""

import json
import subprocess
import sys

from tests import ROOT


def run_script(script, *arguments, **options):
    """The last line that the script prints, read as JSON."""
    command = [sys.executable, "-X", "faulthandler", "-c", script, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def call_isolated(function, *arguments, **options):
    """Call a test module's function in a process of its own. All values travel as JSON."""
    script = (
        "import json, sys;"
        f"from {function.__module__} import {function.__name__} as function;"
        "print(json.dumps(function(*json.loads(sys.argv[1]))))"
    )
    return run_script(script, json.dumps(arguments), **options)
