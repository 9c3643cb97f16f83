"""Train a recipe's stages. Repeat the command to resume an interrupted run."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from mmkernels.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help="mammothmoda, pip-mm, both, or a TOML file")
    parser.add_argument("--output", required=True, type=Path, metavar="FOLDER")
    parser.add_argument("--data", metavar="PATH", help="JSON, JSON Lines, Parquet or a saved data set")
    parser.add_argument("--eval-data", metavar="PATH", help="default: 2%% of the data is held out")
    parser.add_argument("--start", metavar="MODEL", help="'tiny', 'paper', or a supported model's name or folder")
    parser.add_argument("--steps", type=common.positive, help="steps in each stage, instead of the recipe's length")
    parser.add_argument("--max-length", type=common.positive)
    parser.add_argument("--check", action="store_true", help="encode every record and list the bad ones; don't train")
    add_run_arguments(parser)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `distill` has too."""
    parser.add_argument("--media-root", metavar="FOLDER", help="where image paths start; default: beside the data")
    parser.add_argument("--batch-size", type=common.positive, help="samples a step on each device")
    parser.add_argument("--save-steps", type=common.positive, help="steps between checkpoints")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--overwrite", action="store_true", help="replace the output's run once this one is finished")
    parser.add_argument("--skip-bad-records", action="store_true", help="train without the records that can't be used")
    parser.add_argument(
        "--ignore-keys", nargs="+", metavar="KEY", help="keys of records that are neither to be used nor refused"
    )


def run(arguments: argparse.Namespace) -> None:
    from mmkernels.training.recipe import Recipe, Stage, load_recipe
    from mmkernels.training.run import check, train

    given = {name: value for name, value in vars(arguments).items() if value is not None}
    recipe = load_recipe(arguments.recipe)
    names = ("data", "eval_data", "media_root", "start", "max_length", "seed", "ignore_keys")
    trainer = {"batch_size": "per_device_train_batch_size", "save_steps": "save_steps"}
    recipe = replace(
        recipe,
        **{name: given[name] for name in names if name in given},
        trainer=recipe.trainer | {key: given[name] for name, key in trainer.items() if name in given},
    )
    if arguments.steps:
        stages = [replace(stage, steps=arguments.steps, epochs=Stage.epochs) for stage in recipe.stages]
        recipe = replace(recipe, stages=stages)
    if arguments.eval_data:
        recipe = replace(recipe, holdout=Recipe.holdout)
    if arguments.check:
        check(recipe, arguments.output)
        print("The recipe and all records are good")
        return
    result = train(recipe, arguments.output, overwrite=arguments.overwrite, skip_bad_records=arguments.skip_bad_records)
    if os.environ.get("RANK", "0") == "0":
        print(f"The trained model is in {result}")
