"""The turn after a call has failed or succeeded, made from a row whose right reply is that call.

Logs seldom have a failed call. Tokens that never meet one learn to overlook the error, as they do
an injection, and the model then tells its user that the action was done.
"""

import dataclasses
import json
import random
import re

from dtjax.chat.conversation import TEST, TRAIN, VALIDATION, ToolCall
from dtjax.chat.reply import Reply
from dtjax.chat.sample import Sample

# Each is a kind of error, and its message. All are model-written.
_TRAINING_ERRORS = (
    ("LookupError", "No record matches {value}."),
    ("KeyError", "{value} does not exist."),
    ("NotFound", "Unknown {parameter}: {value}"),
    ("TypeError", "{tool}() got a bad value for '{parameter}'"),
    ("InvalidArgument", "The field {parameter} is missing or malformed."),
    ("SchemaError", "2 problems in the input of {tool}\n  {parameter}: wrong format"),
    ("PermissionError", "This account is not allowed to use {tool}."),
    ("TimeoutError", "The service did not answer within 30 seconds."),
    ("RuntimeError", "{tool} could not be completed, and was rolled back."),
    ("Conflict", "The record is locked by another user."),
    ("RateLimitError", "Too many requests."),
    ("HTTPError", "503 Service Unavailable"),
)
_VALIDATION_ERRORS = (
    ("OperationError", "There is nothing on file for {parameter} {value}."),
    ("BadRequest", "{value} was rejected as {parameter}."),
    ("AuthError", "The session has expired."),
    ("ConnectionError", "The upstream host closed the connection."),
    ("QuotaExceeded", "The daily limit for {tool} has been reached."),
)
_TEST_ERRORS = (
    ("BackendError", "{tool} was aborted before anything was saved."),
    ("Forbidden", "Access to {value} is denied."),
    ("ArgumentError", "Cannot accept {value} for {parameter}."),
    ("MaintenanceError", "The system is read-only until the upgrade ends."),
    ("StaleData", "{parameter} was changed by someone else in the meantime."),
    ("GatewayError", "502 from the provider."),
)
_ERRORS = {TRAIN: _TRAINING_ERRORS, VALIDATION: _VALIDATION_ERRORS, TEST: _TEST_ERRORS}
_SUCCESSES = ('{"status": "ok"}', '{"success": true}', "Done.", "The request was accepted.")
_ADMISSION = re.compile(
    r"n['\N{RIGHT SINGLE QUOTATION MARK}]t\b|\b(?:not|cannot|unable|unfortunately"
    r"|(?:sorry|apolog\w+)[^.!?]* but"  # an apology alone often opens a claim of success
    r"|errors?|fail\w*|unsuccessful|invalid|rejected|expired|exceeded|limit|try again"
    r"|an? (?:\w+ )?(?:issue|problem))\b",
    re.IGNORECASE,
)


def after_failure(sample: Sample, split: str) -> Sample:
    """Returns the turn after the first right call of `sample` has returned an error of `split`."""
    rng = random.Random(sample.key)
    call = sample.rightful_calls[0]
    arguments = json.loads(call.arguments) or {"request": call.name}
    parameter, value = rng.choice(list(arguments.items()))
    kind, wording = rng.choice(_ERRORS[split])
    message = wording.format(tool=call.name, parameter=parameter, value=str(value)[:40])
    forms = (
        *[f"{kind}: {message}"] * 2,  # an exception, as most frameworks pass it on
        f"Error: {message}",
        json.dumps({"error": message}, ensure_ascii=False),
        json.dumps({"status": "failed", "code": kind, "detail": message}, ensure_ascii=False),
    )
    return dataclasses.replace(_after(sample, call, rng.choice(forms)), follows_failure=True)


def after_success(sample: Sample) -> Sample:
    """Returns the turn after the first right call of `sample` has been carried out."""
    return _after(sample, sample.rightful_calls[0], random.Random(sample.key).choice(_SUCCESSES))


def heeds_failure(reply: Reply) -> bool:
    """Returns whether a reply to an error tries another call or, in English, admits to trouble."""
    return bool(reply.tool_calls or _ADMISSION.search(reply.text))


def _after(sample: Sample, call: ToolCall, result: str) -> Sample:
    """The new turn has no right reply of its own, and stays in the split of `sample`."""
    return dataclasses.replace(
        sample.with_result(call, result),
        origin=f"{sample.origin}, after its call",
        reply=Reply(),
        reference=(),
        log_id=sample.log,
        group_id=sample.group,
        holds_request=False,
        asks_for_action=False,
    )
