import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.providers.base import Ceiling
from fleet.providers.errors import ProviderError
from fleet.providers.reports import JobReport, JobState
from fleet.providers.slurm import arrays, gres, limits
from fleet.providers.slurm.resubmit import submitted_options
from fleet.providers.utils import hostlist

seeded = settings(derandomize=True, database=None, deadline=None)
spans = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 12)), min_size=1, max_size=4)


@seeded
@given(spans, st.integers(1, 4))
def test_host_ranges_expand_to_each_host(ranges, width):
    text = ",".join(f"{first:0{width}}-{first + more:0{width}}" for first, more in ranges)
    wanted = [f"r{n:0{width}}-ib" for first, more in ranges for n in range(first, first + more + 1)]
    assert hostlist.expand(f"a,r[{text}]-ib,z") == ["a", *wanted, "z"]


def test_host_lists_with_two_ranges():
    assert hostlist.expand("r[1-2]n[08-09]") == ["r1n08", "r1n09", "r2n08", "r2n09"]


@pytest.mark.parametrize("text", ["n[1-", "n]1[", "n[3-1]", "n[a]", "n[]", "n[1-999999999]", "r[1-999]n[1-999]"])
def test_bad_host_lists_are_refused(text):
    with pytest.raises(ValueError, match="host list"):
        hostlist.expand(text)


@seeded
@given(spans, st.integers(1, 3))
def test_an_array_row_is_addressed_by_exactly_its_tasks(ranges, step):
    text = ",".join(f"{first}-{first + more}:{step}" for first, more in ranges)
    row = JobReport(native_id="7", state=JobState.QUEUED, ref={"array": 7, "waiting": text})
    named = arrays.address(row).removeprefix("7_[").removesuffix("]")
    wanted = [task for first, more in ranges for task in range(first, first + more + 1, step)]
    assert ":" not in named
    assert [task for span in arrays.task_ranges(named) for task in span] == wanted


@pytest.mark.parametrize(("text", "count"), [("0x2C", 3), ("1,3,5,7,1...%4", None), ("0-20:5", 5)])
def test_task_counts(text, count):
    assert arrays.task_count(text) == count


@seeded
@given(st.text("gpu:=/(),-0123456789IDXKs ", max_size=40))
def test_any_gres_text_gives_a_count_or_a_value_error(text):
    try:
        assert gres.summed(gres.gpu_entries(text)).total >= 0
    except ValueError as error:
        assert "impossible" in str(error)


@pytest.mark.parametrize(
    ("qos", "associations", "expected"),
    [
        ({}, {}, Ceiling(600, "partition gpu")),
        ({"normal": [60, []]}, {"vision/alice/": 30}, Ceiling(60, "QOS normal")),
        ({"normal": [60, []], "part": [90, []]}, {}, Ceiling(90, "QOS part")),
        ({"normal": [60, ["first"]], "part": [90, []]}, {}, Ceiling(60, "QOS normal")),
        ({"normal": [900, []]}, {}, Ceiling(600, "partition gpu")),
        ({"normal": [900, ["beyond"]]}, {}, Ceiling(900, "QOS normal")),
        ({}, {"vision/alice/": 45, "vision//": 30}, Ceiling(45, "alice in account vision")),
        ({}, {"root//": 30, "vision/bob/": 5}, Ceiling(30, "account root")),
    ],
)
def test_wall_limits_follow_slurms_order(qos, associations, expected):
    known = {"partitions": {"gpu": [600, "part"]}, "parents": {"vision": "root"}}
    row = JobReport(native_id="1", state=JobState.RUNNING, owner="alice", project="vision", partition="gpu")
    row.ref = {"qos": "normal"}
    assert limits.ceiling({**known, "qos": qos, "associations": associations}, row) == expected


WRAPPED = "#!/bin/sh\n# This script was created by sbatch --wrap.\n\npython a.py -x 1\n"


@pytest.mark.parametrize(
    ("line", "script", "options"),
    [
        ("sbatch --gres=gpu:2 -t 5 --exclusive run.sh", "#!/bin/sh", ["--gres=gpu:2", "-t", "5", "--exclusive"]),
        ("/usr/bin/sbatch -d afterok:3 --array 0-9 -G2 run.sh", "#!/bin/sh", ["-G2"]),
        ("sbatch --wrap python a.py -x 1 --gpus 2", WRAPPED, ["--gpus", "2"]),
    ],
)
def test_options_are_recovered_from_a_submit_line(line, script, options):
    assert submitted_options(line, script) == options


@pytest.mark.parametrize("line", ["sbatch run.sh --lr 0.1", "sbatch -J my job run.sh", "srun python a.py", ""])
def test_a_doubtful_submit_line_is_refused(line):
    with pytest.raises(ProviderError, match="cannot be copied faithfully"):
        submitted_options(line, "#!/bin/sh")
