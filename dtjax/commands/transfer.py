"""`dtjax transfer`: alignment only."""

from dtjax.align.maps import AlignFn
from dtjax.align.transfer import Transfer
from dtjax.base.results import TransferResult
from dtjax.base.settings import DeviceSettings, TransferSettings
from dtjax.base.storage import Path
from dtjax.checkpoint.target import open_model
from dtjax.defense.loading import load_tokens
from dtjax.defense.tokens import Tokens
from dtjax.jobs.finish import finish_run
from dtjax.runs.folder import open_run
from dtjax.runtime import hosts


def run_transfer(
    model: Path,
    *,
    tokens: Tokens | Path,
    source: Path | None = None,
    native_tokens: Tokens | Path | None = None,
    out: Path | None = None,
    transfer: TransferSettings = TransferSettings(),
    devices: DeviceSettings = DeviceSettings(),
    align: AlignFn | None = None,
) -> TransferResult:
    """Moves tokens to `model` and writes them to `out`. Nothing is trained or measured.

    Args:
        model: The target: a Hub id, `id@revision` or a folder.
        tokens: The tokens to move, or their file or run folder.
        source: The model that they were made for. Default: the one that they record.
        native_tokens: Tokens trained on `model`, for `norm="native"`.
        out: The run folder. Default: `runs/transfer-MODEL`.
        transfer: The map, its anchors and the rescaling.
        devices: Where the map is fitted.
        align: A function to fit the map in place of `procrustes`. `align(x, y)` gets the
            matching trained rows of the two embedding tables, as float32 NumPy arrays, and
            returns the [source width, target width] matrix that the tokens are multiplied by.

    Returns:
        How the tokens were moved. `Tokens.load(result.out)` reads them.
    """
    hosts.join(devices)
    source_tokens = load_tokens(tokens, [source or model])
    checkpoint = open_model(model)
    move = Transfer(source_tokens, source, checkpoint, transfer, native_tokens, devices, align)
    with open_run(out, "transfer", checkpoint, whole_model=False) as folder:
        with folder.stage("transfer"):
            moved, alignment = move.run(folder.stages)
        common_fields = folder.describe(
            tokens=tokens,
            source=source,
            native_tokens=native_tokens,
            transfer=transfer,
            method=move.method,
            devices=devices,
        )
        result = TransferResult(**common_fields, alignment=alignment)
        finish_run(folder, result, moved)
    return result
