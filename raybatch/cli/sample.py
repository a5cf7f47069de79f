"""The command that chooses rows to rate."""

import json
from typing import TYPE_CHECKING

import click

from raybatch.cli.options import dataset_option

if TYPE_CHECKING:
    from raybatch.commands.sample import Sample


@click.command()
@click.argument("output", metavar="OUT")
@click.option(
    "--rows",
    "size",
    metavar="N",
    type=click.IntRange(min=1),
    default=200,
    show_default=True,
    help="How many rows to choose.",
)
@dataset_option
@click.option("--new", is_flag=True, help="Only the rows that the run before did not hold.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="The default is the job's.")
@click.option(
    "-o",
    "--output",
    "file",
    metavar="FILE",
    required=True,
    help="Write a .csv, .jsonl or .parquet file.",
)
def sample(
    output: str, size: int, dataset: str | None, new: bool, seed: int | None, file: str
) -> None:
    """Choose rows of the last run in OUT to rate, and so learn how many answers are wrong.

    FILE has each row's `id`, `text` and `output`, an empty `correct`, a `weight`, and whatever else
    the next run reads of the row. Fill in `correct`, and name the file as the job's `rated`.

    The rows are spread evenly over the answers' scores, and each dataset gets at least 30 if N
    allows. Copies of an answer are rated once. Those with many copies come first, and the others in
    random order, so you may stop early. Needs no corpus and no models.
    """
    from raybatch import files
    from raybatch.commands.last_run import last_run
    from raybatch.commands.sample import check_sample_target, draw_sample, write_sample
    from raybatch.commands.selection import Selection
    from raybatch.opening import reading
    from raybatch.store.output import Output

    target = files.absolute(file, ".")
    with reading(Output(files.absolute(output, "."))) as catalog:
        run = last_run(catalog)
        check_sample_target(target, run)
        drawn = draw_sample(run, Selection(dataset, new=new), size, seed)
    write_sample(target, drawn)
    _say_what_is_next(file, target, drawn, has_detector=bool(run.job.detector))


def _say_what_is_next(file: str, target: str, drawn: "Sample", *, has_detector: bool) -> None:
    from raybatch.report.render.console import say, show, to_copy
    from raybatch.report.wording import counted, listed, without_secrets
    from raybatch.scores.error_model import FEWEST_OF_A_KIND, FEWEST_ROWS

    parts = listed([f"{count:,} of {name}" for name, count in drawn.datasets.items()])
    say(
        f"{without_secrets(file)} has {counted(len(drawn.rows), 'row')} to rate"
        + f" ({parts})" * (len(drawn.datasets) > 1)
        + f", for {counted(drawn.population, 'answer')} in all."
    )
    say(
        "Write yes or no under `correct`, from the top down, and skip no row for being hard. "
        f"It takes at least {FEWEST_ROWS}, with {FEWEST_OF_A_KIND} of each kind. If you stop "
        "early, leave the other rows in the file."
    )
    job = "the job that fitted the detector" if has_detector else "the job"
    path = json.dumps(without_secrets(target), ensure_ascii=False)
    say(f"Then put this line in {job}, add `p_error` to any `scores` there, and run it again:")
    show(to_copy(f"rated: {{path: {path}, sampling: random}}", indent=""))
