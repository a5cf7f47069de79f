"""Running the real command for a benchmark, and watching its time and memory from outside."""

import contextlib
import json
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.trials import Trial, peak_gb
from benchmarks.workloads import Bench, Workload
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.runners.profile import PROFILE
from raybatch.scores import SCORES

EIGHT = ["md_enc", "md_dec", "rde_enc", "rde_dec", "usp", "msp", "nsp", "entropy"]
SCORES_OF = {
    (ENCODER,): ["md_enc"],
    (PROFILE,): ["ood"],
    (ENCODER, DECODER): EIGHT,
    (ENSEMBLE,): [name for name in SCORES if name.startswith(("pe_", "ep_"))],
}
_BARE = """
import sys, time, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForTextEncoding.from_pretrained(sys.argv[1])
with torch.inference_mode():
    model(**tokenizer(sys.argv[2:], padding=True, return_tensors="pt"))
print(time.time())
"""


@dataclass(frozen=True)
class Run:
    seconds: float  # from the command to its exit
    first_shard_s: float  # to its oldest file of scores
    driver_gb: float  # peak resident memory
    actor_gb: float  # the same, of the largest actor; in a local run, the driver's
    stored_bytes: int
    report: dict
    output: Path

    @property
    def score_s(self) -> float:
        return self.report["timing"]["score_s"]

    @property
    def computed(self) -> int:
        return sum(dataset["computed"] for dataset in self.report["datasets"].values())


def trial(work: Workload, bench: Bench) -> Trial:
    done = score(work, bench)
    scores = pq.read_table(done.output / "scores/corpus")
    peak = done.actor_gb if work.device == "cpu" else math.nan
    return Trial(done.score_s, peak, scores["output"].to_pylist() if work.decodes else [])


def score(work: Workload, bench: Bench) -> Run:
    """A first run of the workload, in one actor that has all the threads."""
    folder = Path(tempfile.mkdtemp(dir=bench.scratch))
    task, generation = work.task, dict(work.generation)
    job = {
        "model": {"name": work.model, "prompt": task.prompt, "max_input_tokens": task.window},
        "generation": {"beams": generation.pop("num_beams"), **generation},
        "datasets": {"corpus": write_corpus(folder / "corpus", work.texts)},
        "scores": SCORES_OF[work.passes],
        "precision": work.precision,
        "resources": {"actors": 1, "cpus_per_actor": work.threads},
    }
    if not work.groups:
        job["groups"] = False
    if work.members:
        job["ensemble"] = {"members": work.members}
    elif work.detector:
        job["detector"] = work.detector
        del job["model"], job["generation"]
    else:
        job["fit"] = {
            "path": str(bench.data.absolute() / "wmt_en_de/train.parquet"),
            "rows": work.fit_rows,
        }
    return run(job, folder / "output")


def fitted(work: Workload, bench: Bench) -> Workload:
    """With its detector saved, as `score_s` would include the reading of many fit rows."""
    output = score(replace(work, texts=work.texts[:1]), bench).output
    return replace(work, detector=str(output / "detector"))


def bare_shard_s(work: Workload) -> float:
    """To import transformers, load the model and encode the workload's texts; not to exit."""
    texts = [work.task.prompt.replace("{text}", text) for text in work.texts]
    started = time.time()
    ended = subprocess.check_output(
        [sys.executable, "-c", _BARE, work.model, *texts], stderr=subprocess.DEVNULL
    )
    return float(ended) - started


def seconds_of(*arguments: str) -> float:
    """Of Python with these arguments."""
    started = time.monotonic()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def run(job: dict, output: Path) -> Run:
    path = output.with_suffix(".json")
    path.write_text(json.dumps(job))
    command = [sys.executable, "-m", "raybatch", "run", str(path), "-o", str(output)]
    started, driver, actor = time.time(), 0.0, 0.0
    with (
        output.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                driver = max(driver, peak_gb(process.pid))
                for child in psutil.Process(process.pid).children(recursive=True):
                    if child.name().startswith("ray::Actor"):
                        actor = max(actor, peak_gb(child.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
    seconds = time.time() - started
    if process.returncode:
        sys.exit(output.with_suffix(".log").read_text())
    stored = sum(file.stat().st_size for file in output.rglob("*") if file.is_file())
    first_shard = min(file.stat().st_mtime for file in output.glob("scores/*/*.parquet")) - started
    report = json.loads((output / "report.json").read_text())
    return Run(seconds, first_shard, driver, actor or driver, stored, report, output)


def write_corpus(folder: Path, texts: list[str], files: int = 1) -> str:
    folder.mkdir(exist_ok=True)
    table, size = pa.table({"text": texts}), len(texts) // files
    for number in range(files):
        pq.write_table(table.slice(number * size, size), folder / f"{number:04}.parquet")
    return str(folder)
