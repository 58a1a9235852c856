"""`dtjax geometry`: what the map does to tokens. It reads nothing but the embedding tables."""

from dtjax.align.geometry import measure_transfer, summarise
from dtjax.align.transfer import Transfer
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import DeviceSettings, TransferSettings
from dtjax.base.storage import Path
from dtjax.base.study_results import GeometryResult
from dtjax.checkpoint.target import open_model
from dtjax.defense.loading import load_tokens
from dtjax.defense.tokens import Tokens
from dtjax.jobs.finish import finish_run
from dtjax.runs.folder import open_run
from dtjax.runtime import hosts


def run_geometry(
    model: Path,
    *,
    tokens: Tokens | Path,
    source: Path | None = None,
    native_tokens: Tokens | Path | None = None,
    out: Path | None = None,
    transfer: TransferSettings = TransferSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> GeometryResult:
    """Measures the Procrustes map to `model`, and `tokens` before and after it.

    Args:
        model: The target: a Hub id, `id@revision` or a folder.
        tokens: The tokens to move, or their file or run folder.
        source: The model that they were made for. Default: the one that they record.
        native_tokens: Tokens trained on `model`, to compare the moved ones with.
        out: The run folder. Default: `runs/geometry-MODEL`.
        transfer: Only its `anchors` may be set.
        devices: Where the map is fitted.

    Returns:
        The fit of the map, with the norms and cosines of the tokens.
    """
    hosts.join(devices)
    if transfer != TransferSettings(anchors=transfer.anchors):
        raise DtjaxError("geometry measures the plain Procrustes map; set only its anchors")
    source_tokens = load_tokens(tokens, [source or model])
    checkpoint = open_model(model)
    move = Transfer(source_tokens, source, checkpoint, transfer, native_tokens, devices)
    with open_run(out, "geometry", checkpoint, whole_model=False) as folder:
        with folder.stage("geometry"):
            geometry = measure_transfer(move)
        common_fields = folder.describe(
            tokens=tokens,
            source=source,
            native_tokens=native_tokens,
            transfer=transfer,
            devices=devices,
        )
        result = GeometryResult(
            **common_fields, source=move.source.name, geometry=geometry, verdict=summarise(geometry)
        )
        finish_run(folder, result)
    return result
