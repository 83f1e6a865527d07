import pytest

from mtgraph.distributed.affinity import cores_of, share
from mtgraph.distributed.ranks import given_rank


@pytest.fixture
def machine(tmp_path):
    """8 cores of two threads, n and n + 8. Even cores are on node 0, odd ones on node 1."""
    for cpu in range(16):
        (tmp_path / f"cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(
            f"{cpu % 8},{cpu % 8 + 8}"
        )
    return tmp_path


def shares(cores, count):
    return [sorted(cpu for c in share(cores, i, count) for cpu in c.cpus) for i in range(count)]


@pytest.mark.parametrize("count", range(2, 9))
def test_ranks_get_whole_cores_of_their_own_on_one_node(machine, count):
    found = shares(cores_of(list(range(16)), machine), count)
    assert sorted(cpu for cpus in found for cpu in cpus) == list(range(16))
    for cpus in found:
        assert len({cpu % 2 for cpu in cpus}) == 1
        assert {cpu ^ 8 for cpu in cpus} == set(cpus)


def test_ranks_stay_within_the_allocation_even_if_they_must_share(machine):
    cores = cores_of([2, 5], machine)
    assert shares(cores, 1) == [[2, 5]]
    assert shares(cores, 4) == [[2], [2], [5], [5]]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a[007-009,012],b1", "a007"), ("a1,b[1-2]", "a1"), ("r[1-2]n[3,5]", "r1n3"), ("x", "x")],
)
def test_sruns_tasks_meet_on_the_first_node(nodes, first):
    env = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": nodes}
    rank = given_rank(
        env | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
    )
    assert (rank.number, rank.size, rank.local, rank.host) == (3, 4, 1, first)


def test_a_batch_script_is_not_a_rank():
    assert given_rank({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}) is None
