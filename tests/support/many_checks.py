"""Runs where Bridge is imported: many answers of `check` and `show` from one process."""

from core_hooks import MegaplugError
from core_hooks.config.describe import check_recipe, describe_recipe, examine_here
from core_hooks.plan import Plan


def checks(recipe, cases, on=None, out=None):
    """For each list of overrides the report or, where there is none, {"error": message}."""

    def check(words):
        try:
            return check_recipe(Plan.create(recipe, words, out=out), on)
        except MegaplugError as error:
            return {"error": str(error)}

    return [check(words) for words in cases]


def on_hardware(recipes):
    return {recipe: check_recipe(Plan.create(recipe, []), hardware) for recipe, hardware in recipes.items()}


def refusals(cases):
    """The error of `show` for each recipe and override, or None."""

    def refusal(recipe, word):
        try:
            describe_recipe(Plan.create(recipe, [word]))
        except MegaplugError as error:
            return str(error)

    return [refusal(*case) for case in cases]


def sections(recipe, cases, name):
    return [describe_recipe(Plan.create(recipe, words))["config"][name] for words in cases]


def before_running(recipe, cases, out):
    """What `run` into the folder `out` would find about the data."""
    found = []
    for words in cases:
        examination = examine_here(Plan.create(recipe, words, out=out), None, download=True)
        examination.check_data()
        steps = examination.config.train.train_iters
        found.append({"steps": steps, "problems": examination.problems, "warnings": examination.warnings})
    return found
