"""The benchmarks' own logic: scheduling the GPU rows, and counting FLOPs."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks import gpu, tables
from benchmarks.common import ROOT
from benchmarks.reliability.mutations import FAULTS
from benchmarks.speed import gpu_rows, throughput
from purerl._accel.dense import affine

FOLDER = Path(__file__).parent.parent / "benchmarks"
# In place of the real rows: one ends well, one raises, and one hangs the first time.
ROWS = """
import json, pathlib, sys, time
name, out = sys.argv[1], pathlib.Path(sys.argv[2])
with open(out / "calls", "a") as calls:
    print(name, file=calls)
path = out / f"{name}.json"
if name == "broken":
    raise RuntimeError("out of memory")
if name == "slow" and not path.exists():
    path.write_text(json.dumps({"rehearsal": True, "status": "unfinished", "loop": 7}))
    time.sleep(600)
path.write_text(json.dumps({"rehearsal": True, "status": "done"}))
"""


def result(path):
    return json.loads(Path(path).read_text())


@pytest.mark.long
def test_a_row_that_fails_or_hangs_costs_only_itself_and_a_second_call_goes_on(monkeypatch):
    here = Path.cwd()
    Path("fake_rows.py").write_text(ROWS)
    monkeypatch.setattr(gpu, "ROOT", here)
    monkeypatch.setattr(gpu, "ROWS_MODULE", "fake_rows")
    monkeypatch.setattr(gpu, "ROWS", {"broken": 1, "slow": 3 / 60, "sound": 1})
    assert gpu.measure(gpu.ROWS, here, minutes=5, rehearse=True) == ["broken"]
    assert "RuntimeError: out of memory" in result("broken.json")["note"]
    assert (result("slow.json")["status"], result("slow.json")["loop"]) == ("unfinished", 7)
    with tarfile.open("results.tar.gz") as tar:
        assert {"sound.json", "broken.log"} <= set(tar.getnames())
    gpu.measure(gpu.ROWS, here, minutes=0.1, rehearse=True)  # too little to begin a row
    gpu.measure(gpu.ROWS, here, minutes=5, rehearse=True)
    assert Path("calls").read_text().split() == ["broken", "slow", "sound", "slow", "broken"]


@pytest.mark.long
def test_a_rehearsed_row_enters_no_table_and_no_folder_of_real_results():
    measured = gpu.run_row("priorities", Path.cwd(), 300, rehearse=True)
    assert measured["status"] == "done"
    assert ("ratio" in measured) != ("skipped" in measured.get("note", ""))

    def cells():
        return [row[1] for row in tables.gpu(Path.cwd())][1:]

    assert set(cells()) == {"not measured"}
    line = [sys.executable, FOLDER / "gpu.py", "--out", "."]
    assert "has rehearsed results" in subprocess.run(line, capture_output=True, text=True).stderr
    Path("priorities.json").write_text(json.dumps(measured | {"rehearsal": False}))
    assert sum("µs" in cell for cell in cells()) == 1


def test_every_row_has_its_code_and_its_line_in_the_table():
    rows = list(gpu.ROWS)
    assert rows == list(gpu_rows.ROWS) == list(tables.GPU_ROWS)


@pytest.mark.parametrize("layer", [affine, lambda x, weights, bias: x @ weights + bias])
def test_a_dense_layers_arithmetic_is_counted_whether_or_not_it_is_a_kernel(layer):
    def loss(*operands):
        return layer(*operands).sum()

    operands = jnp.ones((5, 7)), jnp.ones((7, 11)), jnp.ones(11)
    program = jax.make_jaxpr(jax.value_and_grad(loss, (0, 1)))(*operands)
    assert throughput.matmul_flops(program.jaxpr) == 3 * 2 * 5 * 7 * 11


def test_each_mutation_matches_one_place_in_the_source():
    counts = {
        name: (ROOT / "purerl" / file).read_text("utf-8").count(old)
        for name, file, old, _ in FAULTS
    }
    assert {name for name, count in counts.items() if count != 1} == set()


def test_the_gpu_benchmark_looks_for_its_device_with_code_that_runs():
    result = subprocess.run([sys.executable, "-c", gpu._FIND_GPU], capture_output=True, text=True)
    assert result.returncode == 0 or "JAX finds no GPU" in result.stderr
