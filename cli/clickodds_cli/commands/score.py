from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from clickodds_cli.options import (
    NAME_LIST_METAVAR,
    DateOrderOption,
    DecimalOption,
    EncodingOption,
    HistoryOption,
    LogsArgument,
    ModelArgument,
    build_parse_options,
)
from clickodds_cli.startup import suspend_garbage_collection


def run_score(
    model: ModelArgument,
    data: LogsArgument,
    out: Annotated[Path, Option(help="The output file: .csv, .tsv or .parquet.")],
    history: HistoryOption = None,
    keep: Annotated[
        str | None,
        Option(
            help="The input columns to copy to the output; '' for none. Default: all.",
            metavar=NAME_LIST_METAVAR,
        ),
    ] = None,
    encoding: EncodingOption = "utf-8",
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
) -> None:
    """Predict the click probability of each row of a log, and write the result to a file."""
    with suspend_garbage_collection():
        from clickodds import Predictor
        from clickodds_training.config.data_settings import parse_name_list
        from clickodds_training.evaluation.scoring import open_log_for_model, score_to_file

        parse_options = build_parse_options(encoding, decimal, date_order)
        predictor = Predictor.load(model)
    log = open_log_for_model(predictor.manifest, data, parse_options, history or None)
    row_count, escaped_count = score_to_file(predictor, log, out, parse_name_list(keep))
    typer.echo(f"Scored {row_count:,} rows with version {predictor.version} into {out}")
    if escaped_count:
        typer.echo(
            f"Changed {escaped_count:,} {'cell' if escaped_count == 1 else 'cells'}: a value that "
            "a spreadsheet would run as a formula is prefixed with '. Parquet output is unchanged."
        )
