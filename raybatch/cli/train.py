"""The command that fine-tunes a model from several seeds."""

from typing import Any

import click

from raybatch.cli.options import address_option
from raybatch.train.spec import LEARNING_RATES

_RATES = ", ".join(f"{rate:g} for {kind}" for kind, rate in LEARNING_RATES.items())


@click.command(context_settings={"show_default": True})
@click.option("--kind", type=click.Choice(list(LEARNING_RATES)), required=True)
@click.option("--model", metavar="M", required=True, help="A hub id, folder or URI to start from.")
@click.option("--data", metavar="FILE", required=True, help="A corpus: file, folder, glob or URI.")
@click.option("--seeds", metavar="N", default=1, help="How many members to train.")
@click.option("--epochs", metavar="N", default=1)
@click.option("-o", "--output", metavar="DIR", required=True, help="A folder or URI.")
@click.option("--text", metavar="COLUMN", default="text", help="The model's input.")
@click.option(
    "--text-pair",
    metavar="COLUMN",
    show_default="text_pair, if the data has it",
    help="For classifier and lm: a second text.",
)
@click.option("--no-text-pair", is_flag=True, help="Leave a text_pair column unread.")
@click.option("--label", metavar="COLUMN", show_default="label", help="For classifier: the class.")
@click.option(
    "--reference", metavar="COLUMN", show_default="reference", help="For seq2seq: the output."
)
@click.option("--prompt", default="{text}", help="For seq2seq: as the job's `model.prompt`.")
@click.option("--rows", metavar="N", type=int, help="Use the first N rows only.")
@click.option("--sample", metavar="N", type=int, help="Use N rows, picked at random.")
@click.option("--validation", metavar="FILE", help="In place of a held-out 5% of the data.")
@click.option("--learning-rate", type=float, show_default=_RATES)
@click.option("--batch-size", metavar="N", default=16)
@click.option("--max-tokens", metavar="N", type=int, help="Cut here, not at the model's window.")
@address_option
@click.option("--wait", is_flag=True, help="Wait for an autoscaler if the cluster has no worker.")
def train(**settings: Any) -> None:
    """Fine-tune a model from N seeds, into DIR/seed0, DIR/seed1, ...

    A classifier is kept after each epoch, in DIR/seed0/epoch1, ... Members that an earlier run
    finished with the same data and settings are skipped.
    """
    from raybatch.train import run

    for member in run.train(**settings):
        line = "validation loss " + " -> ".join(f"{loss:.4f}" for loss in member.validation_loss)
        if member.validation_accuracy:
            line += ", accuracy " + " -> ".join(f"{a:.3f}" for a in member.validation_accuracy)
        click.echo(f"{member.path}  {line}{'  (reused)' * member.reused}")
