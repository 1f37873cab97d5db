import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from clickodds.errors import InputError
from clickodds_cli.options import JsonOption, ModelArgument


def run_neighbors(
    model: ModelArgument,
    word: Annotated[str | None, Option(help="The query word, from an item text field.")] = None,
    item: Annotated[str | None, Option(help="The query item id.")] = None,
    count: Annotated[int, Option(min=1, help="The number of neighbors.")] = 10,
    as_json: JsonOption = False,
) -> None:
    """List the nearest words or items by cosine similarity in a user-item model's embeddings."""
    if bool(word) == bool(item):
        raise InputError("pass either --word or --item")

    from rich.console import Console
    from rich.text import Text

    from clickodds.artifacts.bundle import Bundle
    from clickodds_training.reporting.column_tables import create_table
    from clickodds_training.reporting.neighbors import NeighborSearch

    search = NeighborSearch(Bundle.open(model))
    if word:
        neighbors = search.find_similar_words(word, count)
    else:
        neighbors = search.find_similar_items(str(item), count)
    if as_json:
        typer.echo(json.dumps({"neighbours": [asdict(neighbor) for neighbor in neighbors]}))
        return
    table = create_table("Cosine", "Word" if word else "Item", "", numeric_columns=range(1))
    for neighbor in neighbors:
        table.add_row(f"{neighbor.similarity:.3f}", Text(neighbor.name), Text(neighbor.text))
    Console().print(table)
