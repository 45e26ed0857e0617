"""The API reference is current, and every public name is documented."""

from dataclasses import dataclass

import pytest

from scripts.api_reference import PAGE, Entry, public_entries, reference

pytestmark = pytest.mark.slow  # It imports PyTorch and Ray.


@pytest.fixture(scope="module")
def entries():
    pytest.importorskip("ray")
    pytest.importorskip("torch")
    return public_entries()


def test_the_page_is_current(entries):
    page = PAGE.read_text(encoding="utf-8")
    assert page == reference(), "docs/api.md is stale; run `python -m scripts.api_reference`"


def test_the_classes_that_functions_return_are_listed(entries):
    expected = {"Model.run", "Model.inputs", "TensorSpec", "DecoderState.feed", "Generation.read"}
    assert expected <= {entry.name for entry in entries}


def test_every_public_name_has_a_docstring(entries):
    assert [entry.name for entry in entries if not entry.docstring] == []


def test_a_docstring_that_python_makes_up_does_not_count():
    @dataclass
    class Bare:
        size: int

    assert Bare.__doc__ and not Entry("Bare", Bare).docstring


def test_a_docstring_that_lists_arguments_lists_them_all(entries):
    for entry in entries:
        if listed := [name.lstrip("*") for name in entry.section("Args")]:
            assert listed == list(entry.signature.parameters), entry.name


def test_every_field_is_described(entries):
    for entry in entries:
        described = entry.section("Attributes") | entry.section("Args")
        assert set(entry.attributes) <= set(described), entry.name
