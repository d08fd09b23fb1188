"""`megaplug train` chooses the settings that the user left open, trains as `megaplug run` does, and exports."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any, Unpack

from core_hooks.api.errors import MegaplugError
from core_hooks.api.lock import file_lock
from core_hooks.api.machine import Hardware
from core_hooks.config.components import choose_platform
from core_hooks.launch.fork_server import ForkServer
from core_hooks.launch.joining import RESTARTED
from core_hooks.launch.launcher import ask_worker, launch
from core_hooks.launch.preflight import print_lines, refuse_early_mistakes
from core_hooks.launch.ranks import external_rank_variables
from core_hooks.launch.sbatch import Slurm
from core_hooks.request import hub
from core_hooks.request.request import Request
from core_hooks.runs.disk import reporting_full_disk
from core_hooks.runs.folder import RunFolder
from core_hooks.runs.lost_plugins import reporting_lost_plugins
from core_hooks.stack.probe import this_machine
from core_hooks.verbs.export.export import run_export
from core_hooks.verbs.export.job import ExportJob
from core_hooks.verbs.export.record import find_damage, model_to_use
from core_hooks.verbs.export.source import pin_if_unpinned
from core_hooks.verbs.export.stopping import reporting_sigterm
from core_hooks.verbs.options import Options
from core_hooks.verbs.sbatch import sbatch_script
from core_hooks.verbs.train.choose import choose_in_worker
from core_hooks.verbs.train.feedback import with_feedback
from core_hooks.verbs.train.job import Job, without_keys
from core_hooks.verbs.train.origin import Origin, forget_origin
from core_hooks.verbs.train.record import Choice, TrainRecord, is_exported, overrides_of, saved_progress
from core_hooks.verbs.train.result import choose_step
from core_hooks.verbs.train.same_model import require_same_model
from core_hooks.verbs.train.servers import Servers, open_servers

_EXPORT_FLAGS = re.compile(r"--(base|dtype)\b")
"""An export's error may advise these, which `train` does not have."""


def train(
    model: str,
    data: str | Path | Sequence[str | Path],
    overrides: Sequence[str] = (),
    *,
    out: str | Path,
    lora: bool | int = False,
    rewards: str | Sequence[str] = (),
    teacher: str | None = None,
    epochs: float | None = None,
    seq_length: int | None = None,
    dry_run: bool = False,
    ignore_memory: bool = False,
    allow_changes: bool = False,
    allow_mismatch: bool = False,
    share_gpus: bool = False,
    **options: Unpack[Options],
) -> dict[str, Any] | None:
    """Tune `model` on `data` in the run folder `out`, or resume that, and export the result to its folder `model`.

    `model` may also be a finished run or a PEFT adapter. `lora` is True or the rank. The result holds the choices, the
    export's summary, and under `model` the folder to load. Under torchrun or srun, every rank but 0 returns None.
    """
    paths = [data] if isinstance(data, str | Path) else data
    with (
        reporting_lost_plugins(out, options.get("disable", ()), options.get("plugins", ())),
        contextlib.ExitStack() as stack,
    ):
        job = Job.create(
            str(model),
            [str(path) for path in paths],
            with_feedback(overrides, rewards, teacher, options),
            out=out,
            lora=lora,
            epochs=epochs,
            seq_length=seq_length,
            ignore_memory=ignore_memory,
            allow_changes=allow_changes,
            allow_mismatch=allow_mismatch,
            share_gpus=share_gpus,
            **options,
        )
        folder = RunFolder(Path(str(job.request.out)))
        rank_env = external_rank_variables()
        is_first_rank = not rank_env or rank_env["RANK"] == "0"
        # A process that has restarted itself has printed these lines already.
        terminal = sys.stderr if is_first_rank and RESTARTED not in os.environ else None
        print_lines(terminal, f"The data holds {job.found.kind}, so the recipe is {job.request.recipe_name}.")
        if job.origin:
            print_lines(terminal, f"It goes on from {job.origin}.")
        if dry_run:
            _require_exported_origin(job, folder)
        else:
            require_same_model(job, folder)
        hardware = _hardware(job, rank_env)
        servers = stack.enter_context(open_servers(job.request))
        if dry_run:
            record = _choose(job, folder, hardware, servers.training, dry_run=True)
        else:
            record = _choose_and_record(job, folder, hardware, servers)
        if saved_progress(folder):
            print_lines(terminal, *_resume_notes(job, folder, record))
        choices = _effective_choices(record, job.request.given)
        nproc = job.request.nproc
        if not nproc:
            nproc = hardware.count if hardware.count > 1 else None
        job = job.with_choices(overrides_of(choices), nproc)
        print_lines(
            terminal, *map(_describe, choices), f"That makes this command, and then an export:\n  {job.run_command()}"
        )
        if not dry_run:
            servers.export.start()
            launch(job.request, servers.training)
        if not is_first_rank:
            return None
        with reporting_sigterm():
            exported = None if dry_run else _export_if_needed(job, folder, servers.export)
    has_model = not dry_run and is_exported(folder)
    return {
        "recipe": job.request.recipe_name,
        "data": job.found.kind,
        "choices": [asdict(choice) for choice in choices],
        "command": job.run_command(),
        "out": str(folder.path),
        "model": str(model_to_use(folder.path / "model")) if has_model else None,
        "export": exported,
    }


def batch_script(job: Job, slurm: Slurm) -> str:
    """Return the Slurm script that runs this `megaplug train` command, by default on one node of eight GPUs."""
    return sbatch_script(job.request, ["train", *job.cli_arguments], job.config, slurm, Hardware.parse("h100:8"))


def _hardware(job: Job, rank_env: dict[str, str] | None) -> Hardware:
    """Return one device for each rank that a launcher has started or --nproc asks for, or else all the GPUs."""
    machine = this_machine()
    on_gpu = choose_platform(job.request, machine).record.device == "cuda"
    hardware = machine.hardware if on_gpu else Hardware("cpu")
    if rank_env:
        return replace(hardware, count=int(rank_env["WORLD_SIZE"]))
    return replace(hardware, count=job.request.nproc or hardware.count)


def _choose_and_record(job: Job, folder: RunFolder, hardware: Hardware, servers: Servers) -> TrainRecord:
    """Under torchrun or srun every rank comes here. The first to get the lock chooses, and the others read its file."""
    folder.create()
    with reporting_full_disk(folder.path), file_lock(folder.path / ".train.lock", wait=True):
        _record_origin(job, folder, servers.export)
        record = _choose(job, folder, hardware, servers.training, dry_run=False)
        if record != TrainRecord.read(folder):
            with folder.locked():
                record.write(folder)
        return record


def _record_origin(job: Job, folder: RunFolder, server: ForkServer) -> None:
    """Write origin.json, which may change until the run has saved a step. Export an earlier run that needs it."""
    origin = job.origin
    recorded = Origin.read(folder)
    if recorded and recorded != origin:
        if recorded.is_exported_into(folder) and hub.is_model_folder(recorded.model):
            raise MegaplugError(f"{recorded.model} holds {recorded}. Delete that folder, or choose a new --out.")
        with folder.locked():
            forget_origin(folder)
    if origin and origin != recorded:
        origin.write(folder)
    if origin and origin.is_exported_into(folder) and not hub.is_model_folder(origin.model):
        print_lines(sys.stderr, f"Exporting {origin} to {origin.model}, to start from.")
        with reporting_sigterm(), reporting_lost_plugins(origin.given, job.request.disable, job.request.plugin_files):
            _export(job.request, Path(origin.given), Path(origin.model), str(origin.step), server)


def _require_exported_origin(job: Job, folder: RunFolder) -> None:
    if job.origin and job.origin.is_exported_into(folder) and not hub.is_model_folder(job.origin.model):
        raise MegaplugError(
            f"{job.origin.given} must be exported before it can be sized, and a dry run writes nothing. "
            "Drop --dry-run, or export that run and give the result."
        )


def _choose(job: Job, folder: RunFolder, hardware: Hardware, server: ForkServer, *, dry_run: bool) -> TrainRecord:
    """Return the recorded choices if they still apply, or else have a worker make new ones."""
    earlier = TrainRecord.read(folder)
    has_saved = bool(saved_progress(folder))
    digest = job.digest()
    if has_saved and not earlier:
        raise MegaplugError(
            f"{folder.path} holds a run that `megaplug train` did not begin. "
            "Resume it with `megaplug run`, or choose a new --out."
        )
    if earlier and earlier.hardware == str(hardware) and (has_saved or earlier.job == digest):
        return earlier
    server.start()
    refuse_early_mistakes(job.request)
    if earlier and has_saved:
        # A run that has saved a step keeps its sizes, whatever the data or this release would now suggest.
        # On other hardware it gets only a new layout.
        request = job.with_choices(overrides_of(earlier.sizes), None).request
        answer = ask_worker(request, choose_in_worker, server=server, found=None, ranks=hardware.count)
        return replace(earlier, hardware=str(hardware), layout=Choice(**answer["layout"]))
    request = replace(job.request, nproc=None)
    command = job.train_command(dry_run=dry_run)
    answer = ask_worker(
        request, choose_in_worker, server=server, found=asdict(job.found), ranks=hardware.count, command=command
    )
    return TrainRecord(
        job=digest,
        hardware=str(hardware),
        sizes=[Choice(**choice) for choice in answer["sizes"]],
        layout=Choice(**answer["layout"]),
    )


def _effective_choices(record: TrainRecord, user_keys: Collection[str]) -> list[Choice]:
    """Drop the overrides that the user has set. The layout stays even with none left, since its reason is printed."""
    choices = (*record.sizes, record.layout)
    *sizes, layout = [replace(choice, overrides=without_keys(choice.overrides, user_keys)) for choice in choices]
    return [*(choice for choice in sizes if choice.overrides), layout]


def _resume_notes(job: Job, folder: RunFolder, record: TrainRecord) -> Iterator[str]:
    yield f"{folder.path} holds a run with a saved step, so these are the sizes that it began with."
    if record.job != job.digest():
        yield "The command or its files have changed, which a resume may refuse. For another job, take a new --out."


def _describe(choice: Choice) -> str:
    return f"  {shlex.join(choice.overrides) or 'layout'}: {choice.reason}"


def _export_if_needed(job: Job, folder: RunFolder, server: ForkServer) -> dict[str, Any] | None:
    """Export to DIR/model and return the summary, unless the run has only paused or an intact export is there."""
    model = folder.path / "model"
    saved = saved_progress(folder)
    train_config = folder.require_manifest()["config"]["train"]
    if not saved:
        print_lines(sys.stderr, "The run saved no checkpoint, so there is nothing to export.")
        return None
    step, _ = saved
    exits_early = train_config["exit_interval"] or train_config["exit_duration_in_mins"]
    if step < train_config["train_iters"] and exits_early:
        print_lines(sys.stderr, f"The run paused at step {step}. The same command goes on, and exports at the end.")
        return None
    if is_exported(folder):
        damage = find_damage(model)
        if not damage:
            if note := pin_if_unpinned(folder):
                print_lines(sys.stderr, note)
            return None
        print_lines(sys.stderr, f"The export in {model} cannot be used: {damage}.")
    return _export_result(job, folder, server)


def _export_result(job: Job, folder: RunFolder, server: ForkServer) -> dict[str, Any]:
    """An earlier export is moved aside, and not overwritten. It is moved back if this one fails."""
    model = folder.path / "model"
    step, reason = choose_step(folder)
    print_lines(sys.stderr, f"Exporting step {step}, {reason}.")
    backup = None
    is_empty_folder = model.is_dir() and not any(model.iterdir())
    if model.exists() and not is_empty_folder:
        candidates = (folder.path / f"model-{number}" for number in count(1))
        backup = next(path for path in candidates if not path.exists())
        model.rename(backup)
    try:
        result = _export(job.request, folder.path, model, step, server)
    except BaseException:
        if backup and not any(model.glob("*")):
            backup.rename(model)
        raise
    if backup:
        print_lines(sys.stderr, f"The earlier export is now {backup}.")
    if record := TrainRecord.read(folder):
        replace(record, exported=saved_progress(folder)).write(folder)
    return result


def _export(request: Request, run: Path, out: Path, step: int | str, server: ForkServer) -> dict[str, Any]:
    job = ExportJob.create(run.resolve(), out.resolve(), step, allow_mismatch=request.allow_mismatch)
    try:
        return run_export(job, request.disable, request.plugin_files, server=server)
    except MegaplugError as error:
        if not _EXPORT_FLAGS.search(str(error)):
            raise
        command = shlex.join(["megaplug", "export", str(run), "--step", str(step), "--out", str(out)])
        raise MegaplugError(f"{error}\nThat flag goes after this command:\n  {command}") from error
