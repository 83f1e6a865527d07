import pytest
import yaml
from command_line import call
from small_runs import results, small


@pytest.mark.slow
def test_the_example_search_finds_its_best_trial_and_repeats_none(tmp_path, cache, capfd):
    overrides = ["experiment=search", "hydra.sweeper.n_trials=2", "trainer.max_steps=30"]
    fixed = [o for o in small(cache, overrides) if not o.startswith("model.dropout=")]
    call(capfd, "-m", *fixed, f"run_dir={tmp_path}")
    trials = [tmp_path / "0", tmp_path / "1"]
    configs = [yaml.safe_load((trial / "config.yaml").read_text()) for trial in trials]
    assert configs[0]["optimizer"]["peak_rate"] != configs[1]["optimizer"]["peak_rate"]
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert found["best_value"] == max(results(trial)["dev"]["bleu"] for trial in trials)

    written = [(trial / "results.json").stat().st_mtime_ns for trial in trials]
    call(capfd, "-m", *fixed, f"run_dir={tmp_path}")
    assert [(trial / "results.json").stat().st_mtime_ns for trial in trials] == written
    assert yaml.safe_load((tmp_path / "optimization_results.yaml").read_text()) == found
