"""`dtjax geometry`: what the map does to tokens. It reads nothing but the embedding tables."""

from dtjax.align.geometry import map_geometry, with_tokens
from dtjax.align.transfer import Transfer, carry, fit_map
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import DeviceSettings, TransferSettings
from dtjax.base.storage import Path
from dtjax.base.study_results import Geometry, GeometryResult
from dtjax.checkpoint.target import open_model
from dtjax.commands.finish import finish_run
from dtjax.runs.folder import open_run
from dtjax.runtime import hosts
from dtjax.tokens.loading import load_tokens
from dtjax.tokens.value import Tokens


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
    """Measures the Procrustes map to `model`, and `tokens` before and after it."""
    hosts.join(devices)
    if transfer != TransferSettings(anchors=transfer.anchors):
        raise DtjaxError("geometry measures the plain Procrustes map; set only its anchors")
    given = load_tokens(tokens, [source or model])
    checkpoint = open_model(model)
    job = Transfer(given, source, checkpoint, transfer, native_tokens, devices)
    with open_run(out, "geometry", checkpoint, whole_model=False) as folder:
        with folder.stage("geometry"):
            rotation, _ = fit_map(job.source, checkpoint, job.anchors, job.placement)
            geometry = with_tokens(
                map_geometry(job.source, checkpoint, job.anchors, rotation, job.placement),
                given.values,
                carry(given.values, rotation).astype(given.values.dtype),
                job.native.values if job.native else None,
            )
        about = folder.describe(
            tokens=tokens,
            source=source,
            native_tokens=native_tokens,
            transfer=transfer,
            devices=devices,
        )
        result = GeometryResult(
            **about, source=job.source.name, geometry=geometry, verdict=_summary(geometry)
        )
        finish_run(folder, result)
    return result


def _summary(geometry: Geometry) -> str:
    fit = f"The map leaves a residual of {geometry.residual:.1%}"
    if geometry.copy_residual is not None:
        fit += (
            f", against {geometry.copy_residual:.1%} for a copy, and is"
            f" {geometry.relative_identity_distance:.3f} as far from the identity as a random"
            " rotation"
        )
    return (
        f"{fit}. Token norms change by at most {geometry.norm_change:.1e} of themselves."
        " Geometry cannot tell whether the tokens defend; `dtjax evaluate` does."
    )
