"""Run an ablation into its folder, or go on with one that was interrupted."""

import datetime
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import filelock
from msgspec.structs import replace

from colibri_jax.api.selections import expert_masks
from colibri_jax.errors import MachineError, RecordError
from colibri_jax.lab.ablations import provenance, run_folder
from colibri_jax.lab.ablations.launch import cgroup_fault, launch
from colibri_jax.lab.ablations.masks import experts_by_layer
from colibri_jax.lab.ablations.report import Report, read_report
from colibri_jax.lab.ablations.run_folder import CODE, SPEC, TRACES, Row, Run, Variant, is_run, read_rows, read_run
from colibri_jax.lab.ablations.spec import Conditions, Spec, read_spec
from colibri_jax.lab.ablations.trial import Job
from colibri_jax.lab.ablations.variants import unmasked_answer_key, variants_of
from colibri_jax.machine.memory import available_memory
from colibri_jax.models.abilities import require_ability
from colibri_jax.notation.tables import printable, spell
from colibri_jax.plan.machine import probe_machine
from colibri_jax.plan.measure.rates import RateBook
from colibri_jax.plan.planner import usual_reserve
from colibri_jax.plan.survey import locate_draft
from colibri_jax.settings import plugins
from colibri_jax.settings.fields import expand, folder
from colibri_jax.settings.schema import Settings
from colibri_jax.store.locate import locate_with
from colibri_jax.store.progress import Progress, silent
from colibri_jax.store.store import Store
from colibri_jax.tiers.policies import Policy
from colibri_jax.tiers.prefetchers import Prefetcher

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

RUNS = Path("runs")
LOCK = ".lock"
_PLUGINS: dict[str, type] = {"policy": Policy, "prefetcher": Prefetcher}


def ablate(
    spec: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    model: PathLike | None = None,
    progress: Progress | None = None,
) -> Report:
    """Run a spec, given as a file or a dictionary, into the folder `out`, and give its report.

    An unfinished run of the same spec goes on where it stopped. A run folder as `spec` is resumed, or with `out`, run
    again there. `model` takes the place of the spec's.
    """
    home, target = Path.cwd(), None if out is None else expand(folder(out))
    source = spec if isinstance(spec, Mapping) else expand(folder(spec))
    if not isinstance(source, Mapping):
        home = source.parent
        if source.is_dir():
            read_run(source)
            source, home, target = source / SPEC, source / CODE, target or source
    parsed = read_spec(source, model)
    variants = variants_of(parsed)
    modules = _own_modules(variants, home)
    target = (target or _default_folder(parsed, modules)).absolute()
    if is_run(target) and not _is_run_of(target, parsed, modules):
        raise RecordError(f"{target} holds a run of another spec, or of other code. Pass --out with a new folder.")
    if is_run(target) and _is_finished(target, parsed):
        log.warning("%s is finished, so nothing is measured. To run it again, pass --out with a new folder.", target)
    else:
        stores = {variant.name: _import(variant, progress or silent) for variant in variants}
        with _claimed(target):
            run = _open_run(target, parsed, variants, stores, modules)
            _Runner(target, parsed, run, stores, [target / CODE, home.absolute()]).finish()
    report = read_report(target)
    report.save()
    return report


@dataclass(frozen=True)
class _Stores:
    model: Store
    draft: Store | None


def _import(variant: Variant, progress: Progress) -> _Stores:
    """Import a variant's model and draft model, and measure the rates that the planner's predictions need."""
    settings = Settings.parse(variant.settings)
    located = locate_with(variant.conditions["model"], settings)
    require_ability(located.outline.name, located.outline.config, "generate")
    if mask := variant.conditions["masked_experts"]:  # Refuse it now, and not in every trial.
        expert_masks(experts_by_layer(mask, located.outline), located.outline)
    store = located.open(progress)
    draft = locate_draft(variant.conditions["model"], settings, store.outline)
    try:
        RateBook().measured(store.spread, store.outline.encodings, probe_machine(False), settings, None)
    except MachineError as error:
        log.warning("%s will have no predicted speed: %s", variant.name, error)
    return _Stores(store, draft.open(progress) if draft else None)


def _own_modules(variants: list[Variant], home: Path) -> set[Path]:
    """The files beside the spec, or in the working folder, that define its policies and prefetchers."""
    files = set()
    for path, base in ((each.settings.get(key, ""), base) for each in variants for key, base in _PLUGINS.items()):
        if len(parts := re.split("[:.]", path)) > 1:
            plugins.imported(path, base, home)
            candidates = (place / f"{parts[0]}.py" for place in (home, Path.cwd()))
            if file := next(filter(Path.is_file, candidates), None):
                files.add(file)
    return files


def _default_folder(spec: Spec, modules: set[Path]) -> Path:
    name = re.sub(r"[^\w-]+", "-", spec.method.name).strip("-")[:80] or "ablation"
    for number in count(1):
        path = folder(RUNS / (name if number == 1 else f"{name}-{number}"))
        if _is_vacant(path) or (is_run(path) and _is_run_of(path, spec, modules) and not _is_finished(path, spec)):
            break
    return path


def _is_vacant(path: Path) -> bool:
    """A start that was cut short may have left its lock, and partly written files."""
    return not path.exists() or (
        path.is_dir() and not is_run(path) and ((path / LOCK).exists() or not any(path.iterdir()))
    )


def _is_run_of(path: Path, spec: Spec, modules: set[Path]) -> bool:
    copies = ((module, path / CODE / module.name) for module in modules)
    return read_spec(path / SPEC) == spec and all(c.is_file() and c.read_bytes() == m.read_bytes() for m, c in copies)


def _is_finished(path: Path, spec: Spec) -> bool:
    return not _pending(spec, read_run(path), read_rows(path))


def _pending(spec: Spec, run: Run, rows: list[Row]) -> list[tuple[Variant, int | None]]:
    """The variants take turns, and each repeat starts with another, so that drift falls on all alike."""
    done, variants = {(row.variant, row.repeat) for row in rows}, run.variants
    order: list[tuple[Variant, int | None]] = [(variant, None) for variant in variants if spec.method.quality]
    for repeat in range(run.repeats):
        order += [(variants[(index + repeat) % len(variants)], repeat) for index in range(len(variants))]
    return [(variant, repeat) for variant, repeat in order if (variant.name, repeat) not in done]


@contextmanager
def _claimed(target: Path) -> Iterator[None]:
    with run_folder.writing(target):
        if not (is_run(target) or _is_vacant(target)):
            raise RecordError(f"{target} exists, and is not a run folder. Pass --out with a new one.")
        target.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(target / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise RecordError(f"Another process is running {target}.") from None
    with lock:
        yield


def _open_run(target: Path, spec: Spec, variants: list[Variant], stores: dict[str, _Stores], modules: set[Path]) -> Run:
    run = Run(
        name=spec.method.name,
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        repeats=spec.method.repeats,
        versions=provenance.versions(),
        machine=provenance.machine(),
        available_bytes=available_memory().nbytes,
        cgroup_fault=cgroup_fault(),
        stores={name: provenance.store_identity(each.model) for name, each in stores.items()},
        variants=variants,
    )
    if run.cgroup_fault and any(variant.conditions["memory_limit"] for variant in variants):
        log.warning("%s So memory_limit sets the budget, and nothing enforces it.", run.cgroup_fault)
    if not is_run(target):
        with run_folder.writing(target):
            for module in modules:
                (target / CODE).mkdir(exist_ok=True)
                shutil.copyfile(module, target / CODE / module.name)
        run_folder.write_run(target, run, spec.to_yaml())
        return run
    earlier = read_run(target)
    for what, facts in {
        "the processor": lambda run: (run.machine.get("cpu"), run.machine.get("threads")),
        "the software": lambda run: run.versions,
        "the model": lambda run: {name: store.get("content") for name, store in run.stores.items()},
        "the right to make a cgroup": lambda run: bool(run.cgroup_fault),
    }.items():
        if facts(earlier) != facts(run):
            raise RecordError(f"Since {target} began, {what} has changed. Run it anew: pass --out with another folder.")
    log.info("resuming %s", target)
    return earlier


@dataclass
class _Runner:
    folder: Path
    spec: Spec
    run: Run
    stores: dict[str, _Stores]
    code: list[Path]

    def finish(self) -> None:
        pending = _pending(self.spec, self.run, read_rows(self.folder))
        timed = [(variant, repeat) for variant, repeat in pending if repeat is not None]
        unjudged = {variant.name for variant, repeat in pending if repeat is None}
        references = {self._reference(variant) for variant in self.run.variants if variant.name in unjudged}
        wanted = {variant.name for variant, _ in pending} | references
        with run_folder.writing(self.folder), tempfile.TemporaryDirectory(dir=self.folder, prefix=".work-") as work:
            self._work = Path(work)
            for variant in sorted(self.run.variants, key=lambda variant: variant.name not in references):
                if variant.name in wanted:
                    row = self._prepare(variant, variant.name in unjudged | references)
                    if variant.name in unjudged:
                        run_folder.add_row(self.folder, replace(row, variant=variant.name))
            for number, (variant, repeat) in enumerate(timed, 1):
                row = replace(self._trial(variant, repeat), variant=variant.name, repeat=repeat)
                run_folder.add_row(self.folder, row)
                outcome = (
                    f"{spell('_ms', row.figures.get('mean_token_ms'))} a token" if row.status == "ok" else row.status
                )
                log.info("trial %d of %d, %s: %s", number, len(timed), printable(variant.name), outcome)

    def _prepare(self, variant: Variant, with_quality: bool) -> Row:
        log.info("preparing %s", printable(variant.name))
        job, reference = self._job(variant, self._private(variant.name, ".routing")), self._reference(variant)
        job = replace(job, is_timed=False)
        if with_quality:
            logits = self._private(reference, ".npz")
            # Placement changes no bit, so where the baseline does not fit, a variant that does can give its logits.
            is_alike = unmasked_answer_key(variant) == unmasked_answer_key(self.run.variants[self._number(reference)])
            job = replace(
                job,
                quality_text=self.spec.method.quality_text or "",
                baseline_logits=str(logits),
                is_baseline=is_alike and not logits.exists(),
            )
        return launch(job, self.code, self.spec.method.timeout_s)

    def _trial(self, variant: Variant, repeat: int) -> Row:
        """Run a timed trial. Its heat profile is empty, or the untimed run's if the spec names `heat_profile`."""
        (heat := self._work / "trial.routing").unlink(missing_ok=True)
        if "heat_profile" in variant.settings and (trained := self._private(variant.name, ".routing")).exists():
            shutil.copyfile(trained, heat)
        job = self._job(variant, heat, f"{self._number(variant.name)}-{repeat}.jsonl")
        return launch(replace(job, is_confined=not self.run.cgroup_fault), self.code, self.spec.method.timeout_s)

    def _job(self, variant: Variant, heat: Path, trace_name: str | None = None) -> Job:
        stores, conditions = self.stores[variant.name], Conditions(**variant.conditions)
        settings = variant.settings | {"cold_dir": None, "quantize": None, "heat_file": str(heat)}
        settings["draft"] = stores.draft and str(stores.draft.path)
        if "memory" not in settings:
            available = min(filter(None, (self.run.available_bytes, conditions.memory_limit)))
            settings = {"memory": available, "reserve": usual_reserve(available)} | settings
        if conditions.trace:
            trace = self.folder / TRACES / trace_name if trace_name else self._work / "trace.jsonl"
            trace.parent.mkdir(exist_ok=True)
            trace.unlink(missing_ok=True)
            settings["trace"] = str(trace)
        return Job(str(stores.model.path), settings, conditions, self.spec.method.prompts)

    def _reference(self, variant: Variant) -> str:
        return variant.baseline or self.run.variants[0].name

    def _number(self, name: str) -> int:
        return [variant.name for variant in self.run.variants].index(name)

    def _private(self, name: str, suffix: str) -> Path:
        return self._work / f"{self._number(name)}{suffix}"
