"""TensorBoard and Weights & Biases, through Bridge's own writers."""

import struct

import pytest

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": "http://127.0.0.1:9",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
}


def test_tensorboard_gets_every_loss(unbroken):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(unbroken.out / "tensorboard")).Reload()
    logged = {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
    assert logged["lm loss"] == pytest.approx({line["step"]: line["loss"] for line in unbroken.lines})
    validated = {line["step"]: line["validation"]["loss"] for line in unbroken.lines if "validation" in line}
    assert logged["lm loss validation"] == pytest.approx({0: unbroken.first_line["validation"]["loss"], **validated})


def wandb_records(file):
    """W&B's offline file is a LevelDB log: a header, then records in pieces within blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % 32768) in range(1, 7):
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pieces, place = pieces + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_gets_every_loss_in_one_run_across_a_resume(small, unbroken, tmp_path):
    project = "it's a b"
    env = OFFLINE | {f"WANDB_{name}_DIR": str(tmp_path / "wandb") for name in ("DATA", "CACHE", "CONFIG")}
    words = ("--wandb", project, "env_vars.HF_TOKEN=hunter2")
    assert small(*words, env=env, at="^step", count=5, do="SIGTERM").status == 143
    small.finish(*words, env=env)
    records = [record for file in small.out.glob("wandb/offline-run-*/*.wandb") for record in wandb_records(file)]
    runs = {(each.run.project, each.run.display_name, each.run.run_id) for each in records if each.HasField("run")}
    assert runs == {(project, "run", small.manifest["wandb_run_id"])}
    sent = "".join(map(str, records))
    assert "HF_TOKEN" in sent and "hunter2" not in sent
    rows = [{item.key or item.nested_key[0]: item.value_json for item in each.history.item} for each in records]
    logged = {int(row["_step"]): float(row["lm loss"]) for row in rows if "lm loss" in row}
    assert logged == pytest.approx({line["step"]: line["loss"] for line in unbroken.lines})


def test_a_logger_that_is_not_installed_is_named_before_training(small):
    assert "pip install comet_ml" in small("logger.comet_project=x").error()
    assert "The run failed" not in (error := small("logger.comet_api_key=x").error()) and "pip install comet" in error
