import pytest

from mtgraph.cli.hydra.resources import place_tasks
from mtgraph.errors import UserError


def placed(nproc=None, **keys):
    wanted = {"nodes": 2, "ntasks_per_node": 1} | keys
    return place_tasks(wanted, nproc), wanted


@pytest.mark.parametrize(
    ("keys", "gpus"),
    [
        ({"gres": "gpu"}, 1),
        ({"gres": "gpu:a100"}, 1),
        ({"gres": "gpu:2080ti"}, 1),
        ({"gres": "nvme:100,gres/gpu:a100_80gb:8"}, 8),
        ({"gres": "gpu:4", "nproc": 4, "ntasks_per_node": 4}, 4),
        ({"gpus_per_task": 2}, 2),
        ({"gpus_per_task": 1, "ntasks_per_node": 3}, 3),
        ({"additional_parameters": {"gres": "gpu:3"}}, 3),
        ({"additional_parameters": {"gpus-per-node": "a100:3"}}, 3),
        ({"additional_parameters": {"gpus": 12, "nodes": 4}}, 3),
    ],
)
def test_each_gpu_gets_a_task_and_four_cores(keys, gpus):
    found, wanted = placed(**keys)
    assert (found, wanted["ntasks_per_node"], wanted["cpus_per_task"]) == (gpus, gpus, 4)
    assert len(wanted.keys() & {"gres", "gpus_per_node", "gpus", "gpus_per_task"}) == 1


def test_a_job_without_gpus_keeps_its_processes_and_the_clusters_cores():
    assert placed(3, gres="gpumem:9") == (0, {"nodes": 2, "ntasks_per_node": 3, "gres": "gpumem:9"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gpus_per_node": 4, "nproc": 8}, "Leave out trainer.nproc"),
        ({"gres": "gpu:4", "nproc": 1}, "Leave out trainer.nproc"),
        ({"gres": "gpu:4", "ntasks_per_node": 2}, "Leave out hydra.launcher.tasks_per_node"),
        ({"gpus_per_task": 2, "nproc": 2}, "asks for 4 GPUs"),
        ({"gres": "gpu:4", "gpus_per_node": 2}, "different numbers"),
        ({"gres": "gpu:a100:1,gpu:v100:1"}, "of one type"),
        ({"gres": "gpu:-1"}, "not possible"),
        ({"gres": "gpu:9999"}, "The limit is 1,024"),
        ({"additional_parameters": {"gpus": 3}}, "evenly among 2 nodes"),
        ({"additional_parameters": {"nodes": "1-4"}}, "one number"),
        ({"additional_parameters": {"ntasks-per-gpu": 2}}, "not supported"),
    ],
)
def test_a_request_that_would_share_or_waste_gpus_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        placed(**keys)
