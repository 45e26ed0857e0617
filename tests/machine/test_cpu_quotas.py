"""The default number of threads under control groups, in Python and in a C export's code."""

import ctypes
import shutil
import sys

import pytest

import kernweave
from kernweave.backend.codegen import compile_functions
from kernweave.export.c import cores
from kernweave.machine import system
from kernweave.machine.target import resolve_target
from kernweave.runtime.native import Code
from tests.helpers.nets import Net
from tests.helpers.skips import unsuitable

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason=unsuitable("control groups are Linux's")
)

CORES = 16
USUAL = "sys/fs/cgroup"
BOTH = f"{USUAL}/cpu,cpuacct"
LONG = "/kubepods/" + "x" * 200


def v1(folder, cpus):
    quota = -1 if cpus is None else round(cpus * 50_000)
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50_000}


def v2(folder, cpus):
    return {f"{folder}/cpu.max": f"{'max' if cpus is None else round(cpus * 50_000)} 50000"}


def mount(folder, controllers=None, top="/", tags="shared:9 master:1 "):
    """A line of mountinfo, as proc(5) describes it. Without controllers, it is of version 2."""
    kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 none rw,nsdelegate"
    return f"37 36 0:33 {top} ROOT/{folder} rw,nosuid {tags}- {kind}"


# The lines of /proc/self/cgroup and of /proc/self/mountinfo, the groups' files, and the answer.
SYSTEMS = {
    "v1, a sub-group": (
        ["4:cpu:/jobs/a"],
        [mount(f"{USUAL}/cpu", "cpu", tags="")],
        v1(f"{USUAL}/cpu", None) | v1(f"{USUAL}/cpu/jobs/a", 2) | v1(f"{USUAL}/cpu/jobs/b", 1),
        2,
    ),
    "v1, an ancestor on a combined mount": (
        ["5:cpuset:/other", "4:cpu,cpuacct:/jobs/a/b", "1:name=systemd:/other"],
        [mount(f"{USUAL}/cpuset", "cpuset"), mount(BOTH, "cpu,cpuacct")],
        v1(f"{BOTH}/jobs", 3.5) | v1(f"{BOTH}/jobs/a", None) | v1(f"{BOTH}/other", 1),
        3,
    ),
    "v1, mounted elsewhere": (
        ["4:cpuacct,cpu:/a"],
        [mount("cgroup/processor", "cpuacct,cpu")],
        v1("cgroup/processor/a", 0.2),
        1,
    ),
    "v1, a container whose mount starts at its group": (
        ["4:cpu,cpuacct:/docker/abc"],
        [mount(BOTH, "cpu,cpuacct", "/docker/abc")],
        v1(BOTH, 4) | v1(f"{BOTH}/docker", 1),
        4,
    ),
    "v1, a sub-group in a container": (
        ["4:cpu,cpuacct:/docker/abc/service"],
        [mount(BOTH, "cpu,cpuacct", "/docker/abc")],
        v1(BOTH, 4) | v1(f"{BOTH}/service", 2),
        2,
    ),
    "v1, a group that the mount does not show": (
        ["4:cpu:/docker/abcd"],
        [mount(f"{USUAL}/cpu", "cpu", "/docker/abc")],
        v1(f"{USUAL}/cpu", 4) | v1(f"{USUAL}/cpu/d", 1) | v1(f"{USUAL}/cpud", 1),
        4,
    ),
    "v1, no quota": (["4:cpu:/a"], [mount(BOTH, "cpu")], v1(f"{BOTH}/a", None), CORES),
    "v2, no quota": (["0::/a"], [mount(USUAL)], v2(f"{USUAL}/a", None), CORES),
    "v2, a quota above the cores": (["0::/"], [mount(USUAL)], v2(USUAL, 40), CORES),
    "v2, a container with a namespace": (["0::/"], [mount(USUAL)], v2(USUAL, 0.2), 1),
    "v2, the least of the ancestors": (
        ["0::/a/b/c"],
        [mount(USUAL)],
        v2(f"{USUAL}/a", 5) | v2(f"{USUAL}/a/b", 3) | v2(f"{USUAL}/a/b/c", 7),
        3,
    ),
    "v2, a sub-group in a container with no namespace": (
        ["0::/docker/abc/service"],
        [mount(USUAL, top="/docker/abc")],
        v2(USUAL, 4) | v2(f"{USUAL}/service", 2),
        2,
    ),
    "hybrid, with the controller in v1": (
        ["4:cpu,cpuacct:/a", "0::/b"],
        [mount(f"{USUAL}/unified"), mount(BOTH, "cpu,cpuacct")],
        v1(f"{BOTH}/a", 6) | v1(f"{BOTH}/b", 1),
        6,
    ),
    "hybrid, with the controller in v2": (
        ["4:cpuacct:/a", "0::/b"],
        [mount(f"{USUAL}/cpuacct", "cpuacct"), mount(f"{USUAL}/unified")],
        v2(f"{USUAL}/unified/b", 6) | v2(f"{USUAL}/unified/a", 1),
        6,
    ),
    "names with spaces, colons and backslashes": (
        [r"4:cpu:/vm\x2d1.scope/a:b 0::/c"],
        [mount(r"my\040groups", "cpu", r"/vm\134x2d1.scope")],
        v1("my groups/a:b 0::/c", 5),
        5,
    ),
    "long lists, with lines that mean nothing": (
        [*(f"{n}:name=n{n}:{LONG}" for n in range(40)), "", "?", f"4:cpu:{LONG}"],
        [f"1 1 0:1 / / rw - overlay overlay {LONG * 40}", "", "1 2 \\", mount(BOTH, "cpu")],
        v1(BOTH + LONG, 2),
        2,
    ),
    "v1, with the mounts hidden": (["4:cpu,cpuacct:/a"], None, v1(f"{BOTH}/a", 2), 2),
    "v2, with the mounts hidden": (["0::/a"], None, v2(f"{USUAL}/a", 2), 2),
    "v1, with no /proc": (None, None, v1(f"{USUAL}/cpu", 2), 2),
    "v2, with no /proc": (None, None, v2(USUAL, 4), 4),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The folder that stands for the root of the file system, on a machine with many cores."""
    folder = tmp_path_factory.mktemp("system") / "root"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(system, "PROC", folder / "proc")
        patch.setattr(system, "CGROUPS", folder / USUAL)
        patch.setattr(system, "physical_cores", lambda: CORES)
        patch.setattr(cores, "_physical_cores", lambda f: f.value(CORES, cores.I64))
        yield folder


@pytest.fixture(scope="module")
def in_python(root):
    net = Net()
    source = net.model(net.Neg(net.input([1])))
    return lambda: kernweave.compile(source).threads


@pytest.fixture(scope="module")
def in_c(root):
    function = cores.default_threads()
    function.name = "kw_default_threads"
    code = Code(compile_functions([function], resolve_target("cpu")), [function.name])
    return lambda: ctypes.CFUNCTYPE(ctypes.c_int64)(code[function.name])()


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.parametrize("language", ["in_python", "in_c"])
def test_a_quota_limits_the_default(name, language, root, request):
    *described, expected = SYSTEMS[name]
    lay_out(root, *described)
    assert request.getfixturevalue(language)() == expected


@pytest.mark.parametrize(
    ("group", "controllers", "name", "unlimited"),
    [
        ("0::/a/b", None, "memory.max", "max"),
        ("3:memory:/a/b", "memory", "memory.limit_in_bytes", 2**63),
    ],
)
def test_a_groups_limit_bounds_the_memory(root, group, controllers, name, unlimited):
    mounts, own = [mount(USUAL, controllers)], {f"{USUAL}/a/b/{name}": unlimited}
    lay_out(root, [group], mounts, own | {f"{USUAL}/a/{name}": 123_456})
    assert system.memory_bytes() == 123_456
    lay_out(root, [group], mounts, own)
    assert 123_456 < system.memory_bytes() < 2**50


def lay_out(root, groups, mounts, files):
    lists = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
    files = files | {path: "\n".join(lines) for path, lines in lists.items() if lines}
    shutil.rmtree(root, ignore_errors=True)
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n".replace("ROOT", str(root)))
