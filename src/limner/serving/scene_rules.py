"""Finds the scene rules that name an item or a category which the workspace does not have, and never had.

A *target* is what a rule names: an item id, or `category:` followed by a normalized category name.
"""

from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from limner.common.i18n import Message, Text, join_sentences
from limner.data.item_table import get_categories_or_topics
from limner.errors import ConfigurationError, suggest_nearest_name
from limner.serving.item_catalog import ItemCatalog, parse_categories
from limner.storage.scenes import CATEGORY_BOOST_PREFIX, Scene
from limner.storage.snapshot_files import SnapshotDocument, SnapshotTable
from limner.storage.snapshots import Snapshot

_MAX_ERRORS_PER_SCENE = 5
_MAX_COMPARED_NAMES = 20_000  # Bounds the time of the search for the nearest name.


def list_rule_targets(scenes: Iterable[Scene]) -> set[str]:
    """Return the targets of the pins, exclusions, boosts and categories of `scenes`."""
    return {target for scene in scenes for _, target in _iter_rules(scene)}


def find_known_targets(snapshot: Snapshot, targets: Set[str]) -> set[str]:
    """Return those of `targets` that `snapshot` has or excludes, or that an earlier build had."""
    if not targets:
        return set()
    items = snapshot.read_table(SnapshotTable.ITEMS)
    is_target = pc.is_in(items["item"], pa.array(targets, pa.string()))
    known_targets = {*items["item"].filter(is_target).to_pylist(), *_list_category_targets(_list_categories(items))}
    for document in (SnapshotDocument.EXCLUDED_ITEMS, SnapshotDocument.SCENE_TARGETS):
        known_targets.update(snapshot.read_document(document, list[str]) or ())
    return known_targets & targets


def find_scene_errors(
    scenes: Mapping[str, Scene], snapshot: Snapshot, catalog: ItemCatalog | None = None
) -> list[ConfigurationError]:
    """Return an error for each of the first few rules of each scene whose target is unknown.

    Args:
        scenes: The scenes to check, by name.
        snapshot: Has the known items and categories. If it has no items yet, no rule can be checked.
        catalog: Adds the items and categories that were queued since `snapshot`.
    """
    targets = list_rule_targets(scenes.values())
    unknown_targets = targets - find_known_targets(snapshot, targets)
    if unknown_targets and catalog:
        updated_fields = catalog.updated_fields.copy()  # Other threads may add items.
        unknown_targets -= updated_fields.keys()
        for fields in updated_fields.values():
            unknown_targets.difference_update(_list_category_targets(parse_categories(fields.get("category"))))
    if not unknown_targets or not len(items := snapshot.read_table(SnapshotTable.ITEMS)):
        return []
    errors = []
    for name, scene in scenes.items():
        invalid_rules = (rule for rule in _iter_rules(scene) if rule[1] in unknown_targets)
        errors += [_create_error(name, *rule, items) for rule in islice(invalid_rules, _MAX_ERRORS_PER_SCENE)]
    return errors


def _iter_rules(scene: Scene) -> Iterator[tuple[str, str]]:
    """Yield the configuration key and the target of each rule."""
    yield from (("pins", item_id) for item_id in scene.pins)
    yield from (("exclude", item_id) for item_id in scene.exclude)
    for value in scene.categories:
        yield from (("categories", target) for target in _list_category_targets(parse_categories(value)))
    for key in scene.boosts:
        categories = parse_categories(key.removeprefix(CATEGORY_BOOST_PREFIX))
        is_category = key.startswith(CATEGORY_BOOST_PREFIX) and categories
        yield from (("boosts", target) for target in (_list_category_targets(categories) if is_category else [key]))


def _list_category_targets(categories: Iterable[str]) -> list[str]:
    return [CATEGORY_BOOST_PREFIX + category for category in sorted(categories)]


def _list_categories(items: pa.Table) -> set[str]:
    return set().union(*map(parse_categories, get_categories_or_topics(items).unique().to_pylist()))


def _create_error(scene_name: str, key: str, target: str, items: pa.Table) -> ConfigurationError:
    hint: Text | None
    if key in ("categories", "boosts") and target.startswith(CATEGORY_BOOST_PREFIX):
        value = target.removeprefix(CATEGORY_BOOST_PREFIX)
        template = Message('limner.toml, [scenes.{scene}]: {key} names the category "{value}", which no item has.')
        hint = suggest_nearest_name(value, sorted(_list_categories(items))[:_MAX_COMPARED_NAMES])
    else:
        value = target
        template = Message('limner.toml, [scenes.{scene}]: {key} names "{value}", which is not the id of an item.')
        hint = _suggest_item(value, items)
        if key == "boosts":
            hint = join_sentences(hint, Message('The key of a boost is an item id or "category:NAME".'))
    hint = join_sentences(hint, Message("Correct or remove the rule, or add the item."))
    message = template.with_arguments(scene=scene_name, key=key, value=value)
    return ConfigurationError(message, hint=hint, parameter=key, value=value)


def _suggest_item(value: str, items: pa.Table) -> Message | None:
    """Suggest the item whose title is `value`, or else the nearest id among those that sort closest to it."""
    has_title = pc.equal(pc.utf8_lower(items["title"]), value.lower())
    if titled_ids := items["item"].filter(has_title)[:1].to_pylist():
        return Message('Did you mean "{name}"?', name=titled_ids[0])
    position = pc.sum(pc.less(items["item"], value)).as_py()  # The table is sorted by id.
    nearby_ids = items["item"].slice(max(position - _MAX_COMPARED_NAMES // 2, 0), _MAX_COMPARED_NAMES)
    return suggest_nearest_name(value, nearby_ids.to_pylist())
