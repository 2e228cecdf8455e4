"""`RankedNames`, the form in which recognized column names are declared."""

RankedNames = tuple[str, ...]
"""Groups of space-separated names, best first. A group is used only if no column matches an earlier one."""

_ENGLISH_ID_SUFFIXES = ("id", "no", "number", "code", "key")
_CHINESE_ID_SUFFIXES = ("id", "编号", "编码", "号", "代码")


def add_id_suffixes(entities: str) -> str:
    """Return the id column names of the space-separated `entities`: "user" gives "userid userno ..."."""
    names = []
    for entity in entities.split():
        suffixes = _ENGLISH_ID_SUFFIXES if entity.isascii() else _CHINESE_ID_SUFFIXES
        names += [entity + suffix for suffix in suffixes]
    return " ".join(names)
