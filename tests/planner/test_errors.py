from importlib import import_module

import pytest

from planner.errors import MissingExtraError, needing_extra


def test_a_missing_dependency_names_its_extra():
    with pytest.raises(MissingExtraError, match=r"absent_library.*\[onnx\]"), needing_extra("onnx"):
        import_module("absent_library")


def test_a_missing_module_of_our_own_is_not_blamed_on_an_extra():
    with pytest.raises(ModuleNotFoundError), needing_extra("onnx"):
        import_module("planner.absent")
