from functools import cache

import pytest


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """For a family's name, the folder of a small random model, and the model in transformers."""
    from pretrained_models import save_random_model

    @cache
    def of(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_random_model(family, folder)

    return of
