import pickle

import pytest

import limner
from limner.common.i18n import Renderer
from limner.errors import InvalidParameterError, create_unknown_name_error, suggest_nearest_name


def test_error_keeps_its_type_fields_and_translation_when_pickled():
    error = create_unknown_name_error("模型", "itemcf", ["item-cf", "als"], parameter="model")
    restored = pickle.loads(pickle.dumps(error))
    assert isinstance(restored, InvalidParameterError)
    assert (restored.code, restored.parameter, restored.value) == ("invalid_parameter", "model", "itemcf")
    assert Renderer("zh").render(restored.description) == "没有模型“itemcf”。是否想输入“item-cf”？可选：item-cf、als。"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("SPND", 'Did you mean "spend"?'), ("since", 'Did you mean "days_since_purchase"?'), ("xyz", None)],
)
def test_suggest_nearest_name_matches_typos_and_substrings(name, expected):
    assert suggest_nearest_name(name, ["spend", "days_since_purchase"]) == expected


def test_hint_names_a_keyword_in_python_and_a_flag_on_the_command_line(write_file, run_cli):
    log = write_file("user,item,date\na,x,01/02/2024\n")
    with pytest.raises(limner.LimnerError) as raised:
        limner.read_events(log)
    assert raised.value.parameter == "time_format"
    assert 'time_format="day-first"' in raised.value.hint
    assert "--" not in str(raised.value)
    assert "--time-format day-first" in run_cli("stats", log).stderr
