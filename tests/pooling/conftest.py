import functools
import json

import pytest
from pooling.rig import save_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A function like `save_model` that makes each model once. Do not change the files."""

    @functools.cache
    def make(model_type, head, settings):
        folder = tmp_path_factory.mktemp(model_type)
        return save_model(folder, model_type, head, **json.loads(settings))

    return lambda model_type="bert", head="", **settings: make(
        model_type, head, json.dumps(settings)
    )
