"""What about the machine or the model will disappoint."""

from collections.abc import Iterator

from colibri_jax.machine.disk import Disk
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.notation.sizes import GIB, MIB, format_size
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.results import Speed
from colibri_jax.settings.schema import Settings

SLOW_DISK_BYTES_S = 600 * MIB  # Above what SATA carries.
SUPPOSED_GPU = (
    "JAX has no such GPU here, so this plan supposes one. A card needs about 1 GiB more than --gpu-memory, for its "
    "driver and a reserve."
)
SUPPOSED_PLAIN_GPU = "With plain JAX on a supposed GPU, the speeds are those of this CPU."

_DECODER_KEYS = ("batch_size", "kv_dtype", "draft", "sessions", "chat_template", "overflow")
_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
# 9p and drvfs are how WSL2 shows Windows drives; the FUSE ones go by the part after "fuse.".
_REMOTE = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "9p", "drvfs", "ceph", "lustre", "gpfs", "afs"),
    *("beegfs", "glusterfs", "sshfs", "rclone", "s3fs", "gcsfuse", "juicefs"),
}


def cautions(plan: Plan, machine: Machine, settings: Settings) -> Iterator[str]:
    if plan.verdict != "too-small" and plan.predicted_peak_bytes > machine.available_bytes:
        yield (
            f"This plan may take {format_size(plan.predicted_peak_bytes)}, but this machine has only "
            f"{format_size(machine.available_bytes)} available ({machine.origin}). To run it here, lower --memory."
        )
    if machine.disk:
        bytes_s = machine.rates.disk_bytes_s if machine.rates and plan.cold_bytes else None
        yield from disk_cautions(machine.disk, bytes_s)
    if machine.gpu and not machine.gpu.devices:
        yield SUPPOSED_GPU
        if plan.speed and not plan.speed.gpu_bytes_s:
            yield SUPPOSED_PLAIN_GPU
    if plan.speed and plan.speed.gpu_bytes_s:
        yield from _assumed_rates(plan.speed)


def encoder_notices(name: str, config: EncoderConfig, settings: Settings, context: int) -> Iterator[str]:
    if config.embedder and config.embedder.is_assumed:
        yield (
            f"{name} names no pooling, so a text's vector is the mean of its tokens'. Unless it was trained to embed, "
            "such vectors compare poorly."
        )
    if settings.chunk_tokens and settings.chunk_tokens < context:
        yield f"A step holds whole texts, so chunk_tokens is raised to the context, {context}. Lower that instead."
    if idle := [key for key in _DECODER_KEYS if getattr(settings, key) != getattr(Settings, key)]:
        yield f"{name} generates nothing and has no KV cache, so these have no effect: {', '.join(idle)}."


def _assumed_rates(speed: Speed) -> Iterator[str]:
    rates = {
        "--gpu-rate": (speed.gpu_bytes_s, speed.gpu_rate_origin),
        "--link-rate": (speed.link_bytes_s, speed.link_rate_origin),
    }
    assumed = [f"{flag} {rate / GIB:g}G" for flag, (rate, origin) in rates.items() if rate and origin == "assumed"]
    if assumed:
        yield f"It assumes {' and '.join(assumed)}, as of a mid-range card on PCIe 4. State your card's own."


def disk_cautions(disk: Disk, bytes_s: float | None) -> Iterator[str]:
    cure = "Pass a --cold-dir on a local NVMe disk."
    if disk.filesystem in _IN_MEMORY:
        yield f"The cold folder is on {disk.filesystem}, so the store takes RAM outside the budget. {cure}"
    elif disk.filesystem.removeprefix("fuse.") in _REMOTE:
        yield f"The cold folder is on a network file system ({disk.filesystem}), so every read waits for it. {cure}"
    if bytes_s and bytes_s < SLOW_DISK_BYTES_S:
        yield f"The cold folder is on a slow disk ({format_size(bytes_s)}/s). {cure}"
