import functools

import pytest

from tests.generation.formats.families import FAMILIES, Model


@pytest.fixture(scope="package")
def model_of(tmp_path_factory):
    @functools.cache
    def build(name, form="byte_level"):
        return Model(tmp_path_factory.mktemp("family"), FAMILIES[name], form)

    return build


@pytest.fixture(params=FAMILIES)
def model(request, model_of):
    return model_of(request.param)
