"""`dtjax export`: a folder that other runtimes load."""

from dtjax.base.errors import DtjaxError
from dtjax.base.results import ExportResult
from dtjax.base.settings import ExportSettings, ModelSettings
from dtjax.base.storage import Path
from dtjax.checkpoint.leading_bos import with_bos_first
from dtjax.checkpoint.target import open_model, target_for
from dtjax.checkpoint.token_fit import check_fit
from dtjax.defense.loading import load_tokens
from dtjax.defense.tokens import Tokens
from dtjax.export import card
from dtjax.export.evidence import find_test_result
from dtjax.export.folder import export_path, file_names, replacing
from dtjax.export.formats import write_model
from dtjax.jobs.policy import apply_policy


def run_export(
    model: Path,
    *,
    tokens: Tokens | Path,
    result: Path | None = None,
    out: Path | None = None,
    running: ModelSettings = ModelSettings(),
    export: ExportSettings = ExportSettings(),
) -> ExportResult:
    """Writes `model` with `tokens` baked in, or the tokens as an adapter, and a model card.

    Args:
        model: A Hub id, `id@revision` or a folder.
        tokens: Tokens made for `model`, or their file or run folder.
        result: The run folder whose figures go on the card. Default: that of `tokens`.
        out: The local folder to write. Default: `runs/FORMAT-MODEL`.
        running: The prompt layout and template, the trust policy, and the stored weights' type.
        export: The format, and whether a BOS goes before the tokens.

    Returns:
        The folder and the files in it.
    """
    if running.dtype == "int16":
        raise DtjaxError("weights cannot be stored as int16; leave out --dtype")
    checkpoint = open_model(model)
    defense = load_tokens(tokens, [checkpoint.name])
    check_fit(defense, checkpoint)
    if export.bos_first:
        defense = with_bos_first(defense, checkpoint)
    running, _ = apply_policy(running, [], defense)
    target = target_for(defense, checkpoint, running)
    tokens_path = None if isinstance(tokens, Tokens) else tokens
    test_result = find_test_result(defense, target, named_run=result, tokens_path=tokens_path)
    path = export_path(out, export.format, checkpoint.name)

    with replacing(path) as folder:
        write_model(folder, export.format, target, defense.values, running.dtype)
        card.write_guides(folder, path.name, export.format, target, defense, test_result)
        sizes = {name: (folder / name).stat().st_size for name in file_names(folder)}
    return ExportResult(
        model=checkpoint.name,
        out=str(path),
        format=export.format,
        files=sizes,
        measured=test_result is not None,
    )
