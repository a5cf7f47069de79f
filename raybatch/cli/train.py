"""The command that fine-tunes an ensemble's members."""

from typing import Any

import click

from raybatch.cli.options import address_option


@click.command(context_settings={"show_default": True})
@click.option("--kind", type=click.Choice(["seq2seq"]), required=True)
@click.option("--model", metavar="M", required=True, help="A hub id, folder or URI to start from.")
@click.option("--data", metavar="FILE", required=True, help="A corpus: file, folder, glob or URI.")
@click.option("--seeds", metavar="N", default=1, help="How many members to train.")
@click.option("--epochs", metavar="N", default=1)
@click.option("-o", "--output", metavar="DIR", required=True, help="A folder or URI.")
@click.option("--text", metavar="COLUMN", default="text", help="The model's input.")
@click.option("--reference", metavar="COLUMN", default="reference", help="The wanted output.")
@click.option("--prompt", default="{text}", help="The same as the job's `model.prompt`.")
@click.option("--rows", metavar="N", type=int, help="Use the first N rows only.")
@click.option("--validation", metavar="FILE", help="In place of a held-out 5% of the data.")
@click.option("--learning-rate", default=1e-4)
@click.option("--batch-size", metavar="N", default=16)
@click.option("--max-tokens", metavar="N", type=int, help="Cut here, not at the model's window.")
@address_option
@click.option("--wait", is_flag=True, help="Wait for an autoscaler if the cluster has no worker.")
def train(**settings: Any) -> None:
    """Fine-tune a model from N seeds, into DIR/seed0, DIR/seed1, ...

    Members that an earlier run finished with the same data and settings are skipped.
    """
    import raybatch.train

    for member in raybatch.train.train(**settings):
        losses = " -> ".join(f"{loss:.4f}" for loss in member.validation_loss)
        click.echo(f"{member.path}  validation loss {losses}{'  (reused)' * member.reused}")
