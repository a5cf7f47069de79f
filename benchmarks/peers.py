"""sentence-transformers on ONNX Runtime or OpenVINO, from a file of texts to a file of vectors.

`benchmarks.race` runs this script in the environment of peers.txt, which has no raybatch. For each
batch size that it reads, it encodes the file and prints the seconds that this took.
"""

import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

CALIBRATION_ROWS = 64  # of OpenVINO's static scales, on which its speed does not depend
FILES = {
    ("onnx", "plain"): "onnx/model.onnx",
    ("onnx", "O3"): "onnx/model_O3.onnx",
    ("onnx", "dynamic"): "onnx/model_dynamic.onnx",
    ("onnx", "O3_dynamic"): "onnx/model_O3_dynamic.onnx",
    ("openvino", "plain"): "openvino/openvino_model.xml",
    ("openvino", "static"): "openvino/openvino_model_static.xml",
    ("openvino", "static_f32"): "openvino/openvino_model_static.xml",  # with no bfloat16 between
}


def turn_off_telemetry() -> None:
    """Before either runtime is imported. OpenVINO and NNCF report only through that module."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1", HF_HUB_DISABLE_TELEMETRY="1")
    sys.modules["openvino_telemetry"] = None


def export_onnx(name: str, folder: Path) -> None:
    """The library's exports, and its optimised one quantised, which it cannot make itself."""
    import onnx
    import sentence_transformers as st
    import torch
    from onnxruntime.quantization import quantize_dynamic

    model = st.SentenceTransformer(name, backend="onnx", device="cpu")
    model.save(str(folder))
    st.export_optimized_onnx_model(model, "O3", str(folder))
    kind = "avx512_vnni" if torch.cpu.get_capabilities().get("avx512_vnni") else "avx2"
    st.export_dynamic_quantized_onnx_model(model, kind, str(folder), file_suffix="dynamic")
    floats, int8 = (folder / FILES["onnx", export] for export in ("O3", "O3_dynamic"))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(floats, int8, per_channel=True, extra_options=options)


def export_openvino(name: str, folder: Path, texts: list[str]) -> None:
    """As `export_static_quantized_openvino_model`, which would download rows to calibrate on."""
    import nncf
    import openvino
    import sentence_transformers as st

    model = st.SentenceTransformer(name, backend="openvino", device="cpu")
    model.save(str(folder))
    rows = [dict(model.tokenizer(text, truncation=True, return_tensors="np")) for text in texts]
    floats, int8 = (folder / FILES["openvino", export] for export in ("plain", "static"))
    quantised = nncf.quantize(
        openvino.Core().read_model(floats),
        nncf.Dataset(rows),
        subset_size=len(rows),
        model_type=nncf.ModelType.TRANSFORMER,
    )
    openvino.save_model(quantised, int8, compress_to_fp16=False)


def load(folder: Path, backend: str, export: str, precision: str, threads: int):
    import sentence_transformers as st
    import torch

    torch.set_num_threads(1)  # it only pools, and its idle threads would spin beside the runtime's
    options = {"file_name": FILES[backend, export]}
    if backend == "onnx":
        import onnxruntime

        session = onnxruntime.SessionOptions()
        session.intra_op_num_threads = threads
        options |= {"provider": "CPUExecutionProvider", "session_options": session}
    else:  # left to itself, it takes bfloat16 for floats where the CPU has it
        is_wide = precision == "float32" or export == "static_f32"
        hint = {"INFERENCE_PRECISION_HINT": "f32"} if is_wide else {}
        options["ov_config"] = {"INFERENCE_NUM_THREADS": threads, **hint}
    return st.SentenceTransformer(str(folder), backend=backend, device="cpu", model_kwargs=options)


def read_texts(path: str) -> list[str]:
    return pq.read_table(path)["text"].to_pylist()


def main() -> None:
    turn_off_telemetry()
    name, exports, backend, export, precision, threads, texts = sys.argv[1:]
    folder, first = Path(exports), read_texts(texts)[:CALIBRATION_ROWS]
    with redirect_stdout(sys.stderr):
        if not (folder / FILES[backend, export]).exists():
            export_onnx(name, folder) if backend == "onnx" else export_openvino(name, folder, first)
            os.execv(sys.executable, sys.orig_argv)  # or the peak memory would be the export's
        model = load(folder, backend, export, precision, int(threads))
        model.encode(first[:2])
    print("ready", flush=True)
    compiled = set()
    for batch_size in map(int, sys.stdin):
        # OpenVINO compiles kernels for each new shape, which a long job would hardly notice.
        if backend == "openvino" and batch_size not in compiled:
            model.encode(read_texts(texts), batch_size=batch_size)
            compiled.add(batch_size)
        start = time.perf_counter()
        vectors = model.encode(read_texts(texts), batch_size=batch_size)
        np.save(Path(texts).with_name("vectors.npy"), vectors)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
