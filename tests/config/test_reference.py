import ast

from egopipe.config.reference import all_keys, reference_page
from tests.support.files import ROOT


def claimed_keys():
    calls = (
        node
        for file in ROOT.glob("tests/**/test_*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("mark.setting")
    )
    return {argument.value for call in calls for argument in call.args if isinstance(argument, ast.Constant)}


def test_the_setting_markers_name_every_key_and_no_other():
    """This is a checklist. The marked tests show each key's effect."""
    assert claimed_keys() == {key.path for key in all_keys()}


def test_every_key_is_explained_in_the_docs():
    assert [key.path for key in all_keys() if not key.field.description] == []
    assert (ROOT / "docs/config-reference.md").read_text() == reference_page(), "run `make reference`"
