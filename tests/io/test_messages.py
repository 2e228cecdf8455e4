"""Audits and errors of the readers are typed, name options in each interface's terms, and translate to Chinese."""

import re

import pytest

import limner
from limner.common.i18n import Interface, Renderer
from limner.data.events.read_options import ReadOptions
from limner.errors import InvalidInputError
from limner.io.records import read_records
from limner.io.schema.column_names import EVENT_ROLES, TABLE_COLUMN_NAMES
from limner.io.schema.role_titles import INPUT_ROLE_TITLES
from limner.io.schema.roles import MissingRolesError

CHINESE_CONSOLE = Renderer("zh", Interface.CONSOLE)
UNTRANSLATED_TERMS_PATTERN = r"log\.csv|CSV|UTF-8|UTC|EUR|ID|pv|buy|soon"


def find_untranslated(texts):
    """Return the Chinese renderings that contain Latin letters, other than technical terms and input values."""
    renderings = map(CHINESE_CONSOLE.render, texts)
    return [text for text in renderings if re.search("[A-Za-z]", re.sub(UNTRANSLATED_TERMS_PATTERN, "", text))]


def test_stored_audit_renders_in_chinese(write_file):
    workspace = limner.Workspace("shop")
    workspace.ingest(write_file("用户,商品,行为,时间,金额,备注\n1,2,pv,2024-01-31,,\n\n1,2,buy,2024-02-01,5,\n"))
    audit = limner.Workspace("shop").imports()[0].audit
    assert audit.notes
    texts = [audit.layout, *audit.notes, *(column.description for column in audit.columns)]
    texts += [INPUT_ROLE_TITLES[column.role] for column in audit.columns if column.role]
    assert find_untranslated(texts) == []
    assert CHINESE_CONSOLE.render(audit.columns[2].description).startswith("pv 表示浏览")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "用户,商品,时间\n1,2,2024-01-31\n1,2,soon\n",
        "甲,乙\n丙,丁\n",
        "用户,商品,时间\n1,2,01/02/2024\n",
        "用户,商品,金额\n1,2,¥1\n1,2,€1\n",
    ],
)
def test_read_errors_render_in_chinese(write_file, text):
    with pytest.raises(InvalidInputError) as error_info:
        limner.read_events(write_file(text))
    assert find_untranslated([error_info.value.description]) == []


def test_every_input_role_has_title():
    assert set(EVENT_ROLES).union(*TABLE_COLUMN_NAMES.values()) <= INPUT_ROLE_TITLES.keys()


def test_python_error_names_keyword_and_values(write_file):
    with pytest.raises(InvalidInputError, match=re.escape('actions={"0": "click", "1": "purchase"}')) as error_info:
        limner.read_events(write_file("user,item,type\na,x,0\na,x,1\n"))
    assert error_info.value.parameter == "actions"
    assert error_info.value.value == ["0", "1"]


def test_missing_role_hint_uses_role_prefix(write_file):
    path = write_file("user,arm\na,control\n")
    with pytest.raises(MissingRolesError, match=r'"exposures\.time": "NAME"') as error_info:
        read_records(path, "exposures", ReadOptions(), "UTC", ["user", "arm", "time"], role_prefix="exposures.")
    assert error_info.value.value == ["time"]
