"""The command that fine-tunes a model from several seeds."""

from typing import Any

import click

from raybatch.cli.options import address_option
from raybatch.train.spec import LEARNING_RATES, PRECISIONS

_RATES = ", ".join(f"{rate:g} for {kind}" for kind, rate in LEARNING_RATES.items())


@click.command(context_settings={"show_default": True})
@click.option(
    "--kind",
    type=click.Choice(list(LEARNING_RATES)),
    required=True,
    help="An ensemble's members, a classifier for `ood` or `meta`, or a language model for `ppl`.",
)
@click.option("--model", metavar="M", required=True, help="A hub id, folder or URI to start from.")
@click.option("--data", metavar="FILE", required=True, help="A corpus: file, folder, glob or URI.")
@click.option("--seeds", metavar="N", default=1, help="How many members to train.")
@click.option("--epochs", metavar="N", default=1, help="Passes over the data.")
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
@click.option(
    "--validation",
    metavar="FILE",
    show_default="5% of the distinct texts, up to 1,000",
    help="The corpus on which the loss is shown, in nats for each predicted token or label.",
)
@click.option(
    "--learning-rate",
    type=float,
    show_default=_RATES,
    help="AdamW's peak. It rises over 5% of the steps, and then falls to 0.",
)
@click.option("--batch-size", metavar="N", default=16, help="Rows in a step.")
@click.option(
    "--max-tokens",
    metavar="N",
    type=int,
    show_default="the model's window",
    help="Longer rows are cut. A classifier or language model keeps this as its window.",
)
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default="auto",
    help="bfloat16 is mixed precision: the weights, the validation and the checkpoints stay in "
    "float32. `auto` picks it on a GPU that has it, and otherwise float32.",
)
@address_option
@click.option("--wait", is_flag=True, help="Wait for an autoscaler if the cluster has no worker.")
def train(**settings: Any) -> None:
    """Fine-tune a model from N seeds, into DIR/seed0, DIR/seed1 and so on.

    A classifier is kept after each epoch, as in DIR/seed0/epoch1. Each checkpoint is an ordinary
    one, and DIR/seedN/training.json records the settings and the losses.

    The members start from the same weights. They differ in the order of the rows, in their dropout
    masks and in a classifier's new head. Each is a Ray task with one GPU or a share of the cores,
    and holds the data in memory. Rows that lack a needed column are left out.

    A rerun skips the members that are finished, so raising --seeds adds members. It refuses a
    folder whose members were trained on other data or with other settings.
    """
    from raybatch.train import run

    for member in run.train(**settings):
        line = "validation loss " + " -> ".join(f"{loss:.4f}" for loss in member.validation_loss)
        if member.validation_accuracy:
            line += ", accuracy " + " -> ".join(f"{a:.3f}" for a in member.validation_accuracy)
        click.echo(f"{member.path}  {line}{'  (reused)' * member.reused}")
