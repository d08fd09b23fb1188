"""Which recipe a name reaches."""

import pytest

from core_hooks import Dispatcher, MegaplugError, Recipe
from core_hooks.registry.catalog import Catalog
from core_hooks.registry.discovery import Plugin


def plugin(name, *recipes):
    records = (Recipe(build=print, **{"name": each} if isinstance(each, str) else each) for each in recipes)
    return Plugin(name, f"dist-{name}", "1.0", tuple(records))


CATALOG = Catalog(
    [
        plugin("bridge", "llama_sft_config", "shared_config"),
        plugin(
            "one",
            "shared_config",
            "clash",
            {"name": "long_pretrain_config", "aliases": ["short"]},
            {"name": "twin", "aliases": ["twin_library"]},
            {"name": "twin", "tier": "benchmark", "notice": "It forces routing."},
        ),
        plugin("two", {"name": "other", "aliases": ["clash"]}),
        Plugin("off", disabled=True),
    ]
)


def reach(name):
    entry, notices = CATALOG.find_recipe(name)
    return entry.exact_name, entry.record.tier, " ".join(notices)


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("llama_sft_config", "bridge:llama_sft_config"),
        ("bridge:shared_config", "bridge:shared_config"),
        ("short", "one:long_pretrain_config"),
        ("one:short", "one:long_pretrain_config"),
        ("one:clash", "one:clash"),
        ("two:clash", "two:other"),
        ("twin_library", "one:twin"),
    ],
)
def test_a_plain_match_needs_no_notice(name, found):
    assert reach(name) == (found, "library", "")


def test_a_plugin_shadows_bridge_and_says_so():
    name, _, notice = reach("shared_config")
    assert name == "one:shared_config"
    assert "shadows Bridge's recipe" in notice and "bridge:shared_config" in notice


@pytest.mark.parametrize("name", ["twin", "one:twin"])
def test_the_benchmark_wins_and_names_the_librarys_alias(name):
    _, tier, notice = reach(name)
    assert tier == "benchmark"
    assert notice.endswith("The library recipe of that name is twin_library. It forces routing.")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("clash", r"one \(dist-one 1.0\) and two \(dist-two 1.0\). Name one: one:clash or two:other"),
        ("long_pretrian_config", r"Did you mean long_pretrain_config\?"),
        ("lama_sft_config", r"Did you mean llama_sft_config\?"),
        ("long", r"Did you mean long_pretrain_config\?"),
        ("two:short", r"Did you mean one:short\?"),
        ("three:short", "No plugin named 'three' is installed"),
        ("zzz", "Plugin off is disabled"),
    ],
)
def test_anything_else_is_an_error_with_a_way_out(name, message):
    with pytest.raises(MegaplugError, match=message):
        CATALOG.find_recipe(name)


def test_a_clash_of_components_names_both_owners():
    catalog = Catalog([Plugin(name, records=(Dispatcher(name="same"),)) for name in "ab"])
    with pytest.raises(MegaplugError, match="Name one: a:same or b:same"):
        catalog.find(Dispatcher, "same", "dispatcher")
    assert catalog.find(Dispatcher, "b:same", "dispatcher").plugin.name == "b"


def test_some_words_of_a_long_name_suggest_it_before_bridges_near_misses():
    catalog = Catalog([plugin("bridge", "qwen3_32b_sft"), plugin("one", "qwen35_text_2b_sft_thd_1gpu_h100_config")])
    with pytest.raises(MegaplugError, match="Did you mean qwen35_text_2b_sft_thd_1gpu_h100_config"):
        catalog.find_recipe("qwen35_2b_sft")
