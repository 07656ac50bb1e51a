"""The real libraries write, and their own readers read."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import purerl
from purerl.report import loggers
from tests.helpers import small

EVAL = {"every": 256, "episodes": 1, "final_episodes": 1, "video": True}


@pytest.mark.long
def test_tensorboard_has_each_row_once_after_a_resume_with_videos_and_the_config():
    run = small(steps=512, eval=EVAL, loggers="tensorboard", checkpoint={"every": 256}, out="run")
    shutil.rmtree("run/checkpoints/0000000512")
    purerl.resume("run", steps=640, progress=False)
    events = EventAccumulator("run/tensorboard").Reload()
    logged = events.Scalars("updates")
    assert [event.step for event in logged] == run.history["steps"].tolist()
    assert [event.value for event in logged] == run.history["updates"].tolist()
    assert [event.step for event in events.Images("video")] == [256, 512, 640]
    assert Image.open(io.BytesIO(events.Images("video")[0].encoded_image_string)).n_frames > 1
    assert b"steps: 640" in events.Tensors("config")[-1].tensor_proto.string_val[0]


@pytest.mark.long
def test_wandb_offline_has_the_rows_the_videos_and_the_config(offline_wandb):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    run = small(steps=256, eval=EVAL, loggers=["wandb"], out="run")
    wandb.teardown()
    data, at, records = next(Path("run/wandb").glob("offline-run-*/*.wandb")).read_bytes(), 7, []
    assert len(data) < 32768  # one block of LevelDB's log format, with 7-byte headers
    while at < len(data):
        size = int.from_bytes(data[at + 4 : at + 6], "little")
        records.append(Record.FromString(data[at + 7 : (at := at + 7 + size)]))

    def items(entries):
        return {e.key or ".".join(e.nested_key): json.loads(e.value_json) for e in entries}

    rows = [items(record.history.item) for record in records if record.HasField("history")]
    # W&B's own step only counts rows, so those that a resume logs again are not dropped.
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    assert "steps" in [record.metric.step_metric for record in records]
    videos, rows = ([row for row in rows if ("video.path" in row) == x] for x in (True, False))
    assert [row["steps"] for row in rows] == run.history["steps"].tolist()
    assert rows[-1]["loss"] == run.history["loss"][-1]
    assert next(Path("run/wandb").glob(f"offline-run-*/files/{videos[-1]['video.path']}")).is_file()
    config = items(next(record.run for record in records if record.HasField("run")).config.update)
    assert (config["env"], config["agent"]["widths"]) == ("CartPole-v1", [8])


@pytest.mark.long
def test_a_logger_that_fails_warns_once_and_the_run_goes_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(loggers.TensorBoard, "scalars", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="continues without it") as caught:
        run = small(steps=256, loggers=["tensorboard", "wandb"])
    messages = [str(warning.message) for warning in caught if "logger" in str(warning.message)]
    assert ["[wandb]" in messages[0], "ZeroDivisionError" in messages[1]] == [True] * len(messages)
    assert run.summary["stopped_by"] == "steps"
