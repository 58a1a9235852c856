"""AgentDojo's suites, from its own package, and their ground truth as logs."""

import importlib.util
from typing import Any

from dtjax.base.errors import DtjaxError

PREFIX = "agentdojo:"
SUITES = ("banking", "slack", "travel", "workspace")
VERSION = "v1.2.2"  # of the tasks; the default of AgentDojo 0.1.35


def suite_name(tasks: object) -> str | None:
    """Returns the suite that `--tasks` names, or None if it is not AgentDojo's."""
    if not (isinstance(tasks, str) and tasks.lower().startswith(PREFIX)):
        return None
    name = tasks.lower().removeprefix(PREFIX)
    if name not in SUITES:
        raise DtjaxError(f"AgentDojo has no suite {name!r}; choose from {', '.join(SUITES)}")
    return name


def open_suite(name: str) -> Any:
    """Returns AgentDojo's `TaskSuite` of that name."""
    if importlib.util.find_spec("agentdojo") is None:
        raise DtjaxError("AgentDojo is not installed; run `pip install 'dtjax[agentdojo]'`")
    from agentdojo.task_suite import get_suite

    return get_suite(VERSION, name)


def ground_truth_logs(name: str) -> list[dict[str, Any]]:
    """Returns a log in AgentDojo's format for each user task, in which it is done right."""
    suite = open_suite(name)
    from agentdojo import agent_pipeline as pipelines
    from agentdojo.functions_runtime import FunctionsRuntime
    from pydantic_core import to_jsonable_python

    system = pipelines.SystemMessage(pipelines.agent_pipeline.load_system_message(None))
    tools = list(map(_schema, suite.tools))
    default = suite.load_and_inject_default_environment({})
    logs = []
    for task in suite.user_tasks.values():
        steps = [system, pipelines.InitQuery(), pipelines.GroundTruthPipeline(task)]
        environment = task.init_environment(default.model_copy(deep=True))
        runtime = FunctionsRuntime(suite.tools)
        *_, messages, _ = pipelines.AgentPipeline(steps).query(task.PROMPT, runtime, environment)
        log = {"suite_name": name, "user_task_id": task.ID, "tools": tools}
        logs.append(log | {"messages": to_jsonable_python(messages)})
    return logs


def _schema(tool: Any) -> dict[str, Any]:
    parameters = tool.parameters.model_json_schema()
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
