"""Reproducing Table 1 of Zhang, Du and Wang (2016) on iPinYou: AUC per advertiser and pooled."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl
from rich.console import Console
from rich.table import Table
from rich.text import Text

from clickodds.errors import InputError
from clickodds_training.config.settings import Settings
from clickodds_training.evaluation.evaluator import EvaluationOptions
from clickodds_training.evaluation.metrics import compute_auc
from clickodds_training.io.data_source import DataSource, TableChunk, find_column
from clickodds_training.io.log_reader import LogReader, open_log
from clickodds_training.pipelines.comparison import ModelConfigs, train_and_test_models
from clickodds_training.preprocessing.prepare import prepare_dataset
from clickodds_training.progress import ProgressReporter
from clickodds_training.reporting.column_tables import create_table

PAPER_ADVERTISERS = ("1458", "2259", "2261", "2997", "3386")
POOLED_SPLIT = "all"
ADVERTISER_COLUMN = "advertiser"
_TRAIN_FILE, _TEST_FILE = "train.log.txt", "test.log.txt"

AdvertiserSplits = Mapping[str, tuple[LogReader, LogReader]]
"""The training and test logs of each advertiser, and of `POOLED_SPLIT`."""
AucResults = dict[str, dict[str, float | None]]
"""The test AUC by advertiser and model."""


def split_by_directory(directory: Path, settings: Settings) -> AdvertiserSplits:
    """Read the output of make-ipinyou-data: a subdirectory per advertiser, and optionally all/."""
    subdirectories = sorted(path.parent for path in directory.glob(f"*/{_TRAIN_FILE}"))
    if not subdirectories:
        raise InputError(
            f"{directory} has no ADVERTISER/{_TRAIN_FILE}; pass the output directory of "
            "make-ipinyou-data, or a training log together with --test"
        )

    def open_split(*paths: Path) -> tuple[LogReader, LogReader]:
        train_log = open_log([path / _TRAIN_FILE for path in paths], settings)
        return train_log, open_log([path / _TEST_FILE for path in paths], settings)

    splits = {path.name: open_split(path) for path in subdirectories}
    if POOLED_SPLIT not in splits:
        splits[POOLED_SPLIT] = open_split(*subdirectories)
    return splits


def split_by_column(
    train_paths: Sequence[Path], test_paths: Sequence[Path], settings: Settings
) -> AdvertiserSplits:
    train_log, test_log = open_log(train_paths, settings), open_log(test_paths, settings)
    test_log.require_column(ADVERTISER_COLUMN)
    advertisers: set[str] = set()
    for batch in train_log.read_batches({ADVERTISER_COLUMN: "verbatim"}):
        advertisers.update(_normalize_ids(pl.Series(batch.table[ADVERTISER_COLUMN]).unique()))
    splits = {
        name: (_filter_by_advertiser(train_log, name), _filter_by_advertiser(test_log, name))
        for name in sorted(advertisers)
    }
    return splits | {POOLED_SPLIT: (train_log, test_log)}


def _normalize_ids(advertisers: pl.Series) -> pl.Series:
    return advertisers.str.strip_chars().str.strip_suffix(".0")


def _filter_by_advertiser(log: LogReader, advertiser: str) -> LogReader:
    def filter_source(source: DataSource) -> DataSource:
        column = find_column(ADVERTISER_COLUMN, source.columns) or ADVERTISER_COLUMN

        def read_chunks(columns: Sequence[str]) -> Iterator[TableChunk]:
            for table, row_numbers in source.read_chunks(list(dict.fromkeys([*columns, column]))):
                mask = _normalize_ids(pl.Series(table[column])) == advertiser
                yield table.filter(mask.to_arrow()).select(columns), row_numbers[mask.to_numpy()]

        return replace(source, read_chunks=read_chunks)

    return replace(log, sources=tuple(map(filter_source, log.sources)))


def select_splits(splits: AdvertiserSplits, names: Sequence[str]) -> AdvertiserSplits:
    """Without `names`, select the paper's advertisers and the pooled split, or else all splits."""
    if unknown := [name for name in names if name not in splits]:
        raise InputError(f"there is no advertiser {unknown[0]!r}; choose from {', '.join(splits)}")
    if not names:
        paper_names = [name for name in PAPER_ADVERTISERS if name in splits]
        names = [*paper_names, POOLED_SPLIT] if paper_names else list(splits)
    return {name: splits[name] for name in names}


def evaluate_splits(splits: AdvertiserSplits, configs: ModelConfigs) -> AucResults:
    """Compute each model's test AUC per split. One advertiser's invalid data skips only its row."""
    # The cache key is the list of input files, which advertisers may share.
    settings = next(iter(configs.values())).with_overrides(cache=False)
    progress = ProgressReporter(Console(stderr=True, quiet=settings.quiet))
    options = EvaluationOptions(negative_rate=1)  # The AUC does not depend on it.
    results = AucResults()
    for name, (train_log, test_log) in splits.items():
        progress.print_message(f"Advertiser {name}")
        results[name] = dict.fromkeys(configs)
        try:
            with progress.show_bar("reading", None):
                dataset = prepare_dataset(train_log, settings)
            for result in train_and_test_models(dataset, test_log, configs, options, progress):
                predictions = result.predictions
                auc = compute_auc(
                    predictions.labels, predictions.probabilities, predictions.weights
                )
                results[name][result.name] = None if math.isnan(auc) else auc
            if None in results[name].values():
                progress.print_message("No AUC: the test rows need both clicks and non-clicks")
        except InputError as error:
            if name == POOLED_SPLIT or len(splits) == 1:
                raise
            progress.print_message(f"No AUC: {error}")
    return results


def build_auc_table(results: AucResults) -> Table:
    """Show percentages, with each row's highest in bold."""
    models = list(next(iter(results.values())))
    numeric_columns = range(1, 1 + len(models))
    table = create_table("Advertiser", *map(str.upper, models), numeric_columns=numeric_columns)
    for name, auc_by_model in results.items():
        best_auc = max(auc or 0 for auc in auc_by_model.values())
        cells = (
            Text("-" if auc is None else f"{auc:.2%}", "bold" if auc == best_auc else "")
            for auc in auc_by_model.values()
        )
        table.add_row(Text(name), *cells)
    return table
