"""Checks and times the CPU, and then each GPU in turn."""

import logging
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from raybatch.doctor.agreement import Agreement, Check
from raybatch.doctor.scoring import scoring_checks
from raybatch.doctor.speed import Speed, Timer
from raybatch.errors import RaybatchError
from raybatch.models import kernels, products
from raybatch.models.device import choose_device, kind_of, native_precision
from raybatch.models.hub import one_line
from raybatch.models.memory import size
from raybatch.models.spec import Precision

log = logging.getLogger("raybatch")


@dataclass(frozen=True)
class DeviceReport:
    device: str
    name: str
    ok: bool
    checks: list[Check] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)  # none if a check failed
    error: str | None = None  # why the device cannot be used, or timed


@dataclass(frozen=True)
class Diagnosis:
    ok: bool
    versions: dict[str, str]
    devices: list[DeviceReport]
    notes: list[str]


def examine() -> Diagnosis:
    devices, unusable = ["cpu"], []
    try:
        if (gpu := choose_device()) != "cpu":
            devices += [f"{gpu}:{n}" for n in range(torch.get_device_module(gpu).device_count())]
    except RaybatchError as error:
        unusable.append(DeviceReport("gpu", "unusable", ok=False, error=str(error)))
    with tempfile.TemporaryDirectory(prefix="raybatch-") as scratch:
        agreement, timer = Agreement(Path(scratch)), Timer(Path(scratch))
        reports = [_examine(device, agreement, timer) for device in devices] + unusable
    notes = ["This machine shows no GPU."] if len(reports) == 1 else []
    if kernels.compiler_fault() or products.compiler_fault():
        notes.append("The CPU would be faster with a C compiler that has OpenMP, such as gcc.")
    if torch.get_float32_matmul_precision() != "highest":
        notes.append(
            "torch is set to round float32 products to TF32 on a GPU, which shows as a mismatch. "
            "Unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE."
        )
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    return Diagnosis(all(report.ok for report in reports), versions, reports, notes)


def _examine(device: str, agreement: Agreement, timer: Timer) -> DeviceReport:
    log.info("Checking %s.", device)
    on_cpu, runtime = kind_of(device) == "cpu", torch.get_device_module(device)
    with nullcontext() if on_cpu else runtime.device(device):
        native = native_precision(device)
        precisions: list[Precision] = [*dict.fromkeys(("float32", native))]
        if on_cpu:
            precisions.append("int8")
            name = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
        else:
            card = runtime.get_device_properties(device)
            name = f"{card.name}, {size(card.total_memory)}"
        checks = [] if on_cpu else list(scoring_checks(device))
        checks += [check for p in precisions for check in agreement.checks(device, p)]
        is_sound = all(check.ok for check in checks)
        try:
            speeds = list(timer.speeds(device, native)) if is_sound else []
        except Exception as error:  # noqa: BLE001  (only these batches are of a real run's size)
            return DeviceReport(device, name, False, checks, error=one_line(error))
    return DeviceReport(device, name, is_sound, checks, speeds)
