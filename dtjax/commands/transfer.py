"""`dtjax transfer`: alignment only."""

from dtjax.align.transfer import Transfer
from dtjax.base.results import TransferResult
from dtjax.base.settings import DeviceSettings, TransferSettings
from dtjax.base.storage import Path
from dtjax.checkpoint.target import open_model
from dtjax.commands.finish import finish_run
from dtjax.runs.folder import open_run
from dtjax.runtime import hosts
from dtjax.tokens.loading import load_tokens
from dtjax.tokens.value import Tokens


def run_transfer(
    model: Path,
    *,
    tokens: Tokens | Path,
    source: Path | None = None,
    native_tokens: Tokens | Path | None = None,
    out: Path | None = None,
    transfer: TransferSettings = TransferSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> TransferResult:
    """Moves tokens to `model` and writes them to `out`. Nothing is trained or measured."""
    hosts.join(devices)
    given = load_tokens(tokens, [source or model])
    checkpoint = open_model(model)
    job = Transfer(given, source, checkpoint, transfer, native_tokens, devices)
    with open_run(out, "transfer", checkpoint, whole_model=False) as folder:
        with folder.stage("transfer"):
            moved, alignment = job.run(folder.stages)
        about = folder.describe(
            tokens=tokens,
            source=source,
            native_tokens=native_tokens,
            transfer=transfer,
            devices=devices,
        )
        result = TransferResult(**about, alignment=alignment)
        finish_run(folder, result, moved)
    return result
