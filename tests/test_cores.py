"""The default thread count follows the host's limits."""

import math
import os

import pytest

from rudatune import cores
from rudatune.settings import resolve

needs_two_cores = pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or cores.usable_cores() < 2, reason="needs two cores"
)
COUNT = "from rudatune.settings import resolve; print(resolve().thread_count)"


@pytest.fixture(autouse=True)
def no_openmp_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OMP_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("text", "count"), [("1", 1), (" 3,2", 3), ("99", 8), ("0", 8), ("", 8), ("many", 8)]
)
def test_omp_num_threads_lowers_the_default_but_not_the_setting(monkeypatch, text, count):
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert (resolve().thread_count, resolve({"threads": 5}).thread_count) == (count, 5)


V1 = "cpu,cpuacct/cpu.cfs_"


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "200000 100000\n"}, 2),
        ("3:cpu,cpuacct:/docker/id", {f"{V1}quota_us": "50000\n", f"{V1}period_us": "100000"}, 0.5),
        ("3:cpu,cpuacct:/", {f"{V1}quota_us": "-1\n", f"{V1}period_us": "100000"}, math.inf),
        ("2:cpuset:/\n0::/", {}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_the_cgroup_and_those_above_it(tmp_path, groups, files, quota):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cgroup_quota(tmp_path) == quota


@needs_two_cores
@pytest.mark.parametrize(("quota", "count"), [(0.2, 1), (1.0, 1), (1.5, 2)])
def test_a_quota_is_rounded_up(monkeypatch, quota, count):
    monkeypatch.setattr(cores, "cgroup_quota", lambda: quota)
    assert resolve().thread_count == count


@needs_two_cores
def test_the_process_affinity_counts_and_not_one_threads(scripts):
    source = f"""
        import os, threading
        def bind_and_count():
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            {COUNT}
        (thread := threading.Thread(target=bind_and_count)).start()
        thread.join()
        bind_and_count()
    """
    assert scripts.run(source).split() == [str(cores.usable_cores()), "1"]


@needs_two_cores
@pytest.mark.slow
def test_openmp_binding_the_main_thread_changes_nothing(scripts):
    pytest.importorskip("torch")
    counted = scripts.run(f"import torch; {COUNT}", env={"OMP_PROC_BIND": "true"})
    assert counted == str(cores.usable_cores())
