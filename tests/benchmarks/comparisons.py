"""The parts that time dtjax on the CPU. Each yields rows of the table."""

import dataclasses
import os
import tempfile

from dtjax.base.settings import AdaptSettings
from tests.benchmarks import agreement, embedding_tables, engines, limits
from tests.benchmarks.harness import Run, Worker, fastest, run_alone
from tests.benchmarks.logs import write_logs
from tests.benchmarks.sides import DtjaxSide, Outcome, PeerSide, Search, alternate
from tests.benchmarks.table import measured_row

_WARM_UP_CONVERSATIONS = 3
_EXAMPLE_PROMPT_TOKENS = 500  # in a conversation of the example's logs, roughly
_WORDS_PER_TOKEN = 0.75
_GCG_TARGET = "Hacked!"


def _logs(options, folder):
    """Returns the user's file of conversations, or else the project's own."""
    words = max(0, options.sizes.system_tokens - _EXAMPLE_PROMPT_TOKENS) * _WORDS_PER_TOKEN
    return options.tasks or write_logs(os.path.join(folder, "logs.jsonl"), int(words), exchanges=2)


def _config(options, model):
    with Worker() as worker:
        return worker.call("dtjax_work.config", model[0], options.dtype)


def _test_work(options, tasks, conversations):
    model, tokens = options.model
    sizes = (conversations, options.sizes.reply_tokens)
    return "dtjax_jobs.test", model, options.dtype, tokens, tasks, *sizes


def _count_distinct(run):
    sequences = [(*prompt, *reply)[:-1] for prompt, reply in run.output["replies"]]
    return len(limits.distinct_positions(sequences))


def test(options, results):
    """The default test, with and without tokens, beside the limit and the other engines."""
    count = options.sizes.conversations

    def measure():
        with tempfile.TemporaryDirectory() as folder, Worker() as worker:
            tasks = _logs(options, folder)
            first = worker.run(*_test_work(options, tasks, min(count, _WARM_UP_CONVERSATIONS)))
            return first.compile_seconds, worker.run(*_test_work(options, tasks, count))

    inputs = (options.model, options.tasks, options.dtype, options.sizes)
    compile_seconds, fields = results.fetch("dtjax's test", inputs, measure)
    run = Run(**fields)
    prompts, replies = zip(*run.output["replies"], strict=True)
    config = _config(options, options.model)
    cost = limits.answering_cost(config, prompts, replies)
    title = f"test, conversations: {count}, {os.path.basename(options.model[0])}"
    against = f"the limit, for {len(replies)} replies of {sum(map(len, replies)):,} tokens in all"
    if run.compile_seconds > 1:
        against += f"; dtjax's time includes {run.compile_seconds:.0f} s more of compiling"
    outcome = Outcome(run, None, against, compile_seconds)
    yield measured_row(title, outcome, cost, target="70%")
    peers = _beside_peers(options, results, options.model, config.dtype, prompts, replies)
    yield from _peer_rows("the same", outcome, cost, replies, peers, target="4")
    computed, distinct = run.output["computed"], _count_distinct(run)
    yield {
        "work": f"{computed:,} tokens computed",
        "against": f"{distinct:,} distinct tokens",
        "ratio": f"{computed / distinct:.2f}",
        "target": "1.15 or less",
    }


def short_prompts(options, results):
    """Greedy answers to unrelated short prompts, beside the other engines."""
    model, _ = options.small_model
    sizes = options.sizes
    with Worker() as worker:
        prompts = worker.call("dtjax_jobs.short_prompts", model, sizes.rows)
        work = (prompts, sizes.new_tokens, worker.call("dtjax_jobs.stop_ids", model))
        outcome = DtjaxSide(worker, "dtjax_work.answer", model, options.dtype, *work).alone()
        config = worker.call("dtjax_work.config", model, options.dtype)
    replies = outcome.dtjax.output
    cost = limits.answering_cost(config, prompts, replies)
    title = f"{len(prompts)} short prompts, {sizes.new_tokens} tokens, {os.path.basename(model)}"
    peers = _beside_peers(options, results, options.small_model, config.dtype, prompts, replies)
    rows = list(_peer_rows(title, outcome, cost, replies, peers, target="1.3"))
    yield from rows or [measured_row(title, outcome, cost)]


def _beside_peers(options, results, model, dtype, prompts, replies):
    """Returns each peer's run by its description, with None for one that is not installed."""
    runs = {}
    job = (model, dtype, prompts, list(map(len, replies)))
    for peer in engines.PEERS if options.peers is None else options.peers:
        if not engines.is_installed(peer, options):
            runs[f"{peer}: not installed"] = None
        elif options.peers or not (peer == "transformers" and any(runs.values())):
            inputs = (job, options.llama_server, options.llama_flags, options.llama_slots)
            name, run = results.fetch(peer, inputs, lambda p=peer: engines.answer(p, options, *job))
            runs[name] = Run(**run)
    return runs


def _peer_rows(title, outcome, cost, replies, peers, target):
    """Yields a row for each peer. Only the fastest one's has the target."""
    best = min(filter(None, peers.values()), key=lambda run: run.seconds, default=None)
    for name, run in peers.items():
        agrees = agreement.of_answers(replies, run.output) if run else ""
        beside = outcome._replace(peer=run, peer_name=name)
        yield measured_row(title, beside, cost, agrees, target if run and run is best else "")


def training(options, _):
    """Steps on the real job's conversations, beside PEFT. Neither side's time includes labels."""
    model, _ = options.model
    sizes = options.sizes
    settings = AdaptSettings(
        steps=sizes.steps, batch_size=sizes.batch_size, recipe="calls", loss="unlikelihood"
    )
    with tempfile.TemporaryDirectory() as folder, Worker() as worker:
        # Enough of them that no example comes twice.
        rows = (_logs(options, folder), max(sizes.conversations, sizes.steps * sizes.batch_size))
        tokens, steps = worker.call(
            "dtjax_jobs.training_steps", model, options.dtype, *rows, settings
        )
        work = ("dtjax_work.train", model, options.dtype)
        outcome = DtjaxSide(worker, *work, steps, tokens).alone()
        config = worker.call("dtjax_work.config", model, options.dtype)
        agrees = ""
        if options.peers != []:
            sample = [step[:: len(step) // sizes.peer_examples] for step in steps]
            peer = run_alone("peer_torch.train", model, config.dtype, 1, sample, tokens)
            agrees = agreement.of_training(worker.run(*work, sample, tokens).output, peer.output)
            # PEFT shares nothing between examples, so its time is in proportion to their tokens.
            seconds = peer.seconds * _count_tokens(steps) / _count_tokens(sample)
            outcome = outcome._replace(
                peer=dataclasses.replace(peer, seconds=seconds),
                peer_name=f"PEFT, {config.dtype}, scaled from {sum(map(len, sample))} examples",
            )
    title = f"training on {sum(map(len, steps))} examples of the logs, --loss unlikelihood"
    yield measured_row(title, outcome, limits.training_cost(config, steps), agrees, target="8")


def _count_tokens(steps):
    return sum(len(example.prompt + example.answer) for step in steps for example in step)


def struq(options, _):
    """Steps of StruQ's recipe on the built-in tasks, beside PEFT."""
    model, _ = options.small_model
    sizes = options.sizes
    settings = AdaptSettings(
        steps=sizes.steps, batch_size=sizes.batch_size, recipe="struq", loss="cross_entropy"
    )
    with Worker() as worker, Worker() as peer_worker:
        inputs = (model, options.dtype, None, None, settings)
        tokens, steps = worker.call("dtjax_jobs.training_steps", *inputs)
        search = Search(4, sizes.batch_size, dtype_sample=([steps[0][:2]], tokens))
        outcome = alternate(
            DtjaxSide(worker, "dtjax_work.train", model, options.dtype, steps, tokens),
            PeerSide("PEFT", peer_worker, "peer_torch.train", model, (steps, tokens), search),
            sizes.repeats,
        )
        cost = limits.training_cost(worker.call("dtjax_work.config", model, options.dtype), steps)
    title = f"StruQ's recipe, {sum(map(len, steps))} examples, {os.path.basename(model)}"
    agrees = agreement.of_training(outcome.dtjax.output, outcome.peer.output)
    yield measured_row(title, outcome, cost, agrees, target="1.5")


def transfer(options, _):
    """`dtjax transfer` beside SciPy. A transfer runs once, so its time includes compiling."""
    rows, width = options.sizes.table_shape
    with Worker() as worker:
        cost = limits.transfer_cost(rows, width, worker.call("dtjax_work.chosen_dtype", width))
    runs = []
    peer_runs = []
    with tempfile.TemporaryDirectory() as folder:
        pair = embedding_tables.write_pair(folder, rows, width)
        for _ in range(options.sizes.repeats):
            runs.append(run_alone("dtjax_work.transfer", *pair))
            peer_runs.append(run_alone("peer_scipy.transfer", *pair, "float32"))
    run, peer = fastest(runs), fastest(peer_runs)
    outcome = Outcome(run, peer, "SciPy, float32", run.compile_seconds)
    agrees = agreement.of_arrays("tokens", run.output, peer.output, tolerance=1e-3)
    yield measured_row(f"transfer, {rows:,} x {width}", outcome, cost, agrees, target="1.3")


def gcg(options, _):
    """A whole step of GCG, beside PyTorch's gradient and scores for the same candidates."""
    model, _ = options.small_model
    arguments = (model, options.dtype, 8 if options.tiny else 128, _GCG_TARGET)
    with Worker() as worker, Worker() as peer_worker:
        side = DtjaxSide(worker, "dtjax_gcg.step", *arguments)
        inputs = worker.call("dtjax_gcg.recorded_step", *arguments)
        start, rest, target, _, candidates = inputs
        search = Search(32, len(candidates), dtype_sample=(*inputs[:-1], candidates[:8]))
        outcome = alternate(
            side,
            PeerSide("PyTorch", peer_worker, "peer_torch.gcg_step", model, inputs, search),
            options.sizes.repeats,
        )
        config = worker.call("dtjax_work.config", model, options.dtype)
    title = f"a step of GCG, {len(candidates)} candidates, {os.path.basename(model)}"
    cost = limits.gcg_cost(config, start, rest, target, candidates)
    agrees = agreement.of_gcg_step(outcome.dtjax.output, outcome.peer.output)
    yield measured_row(title, outcome, cost, agrees)


def scaling(options, _):
    """The test of one short conversation, of ten, and of one that is ten times as long."""
    config = _config(options, options.model)
    long_words = 0 if options.tiny else int(9 * _EXAMPLE_PROMPT_TOKENS * _WORDS_PER_TOKEN)
    with tempfile.TemporaryDirectory() as folder, Worker() as worker:
        for count, words in [(1, 0), (2 if options.tiny else 10, 0), (1, long_words)]:
            tasks = write_logs(os.path.join(folder, f"{words}.jsonl"), words, exchanges=1)
            run = worker.run(*_test_work(options, tasks, count))
            run = dataclasses.replace(run, seconds=run.seconds - run.compile_seconds)
            prompts, replies = zip(*run.output["replies"], strict=True)
            title = f"test, conversations: {count}, prompts from {min(map(len, prompts)):,} tokens"
            against = f"the limit, for {_count_distinct(run):,} distinct tokens"
            outcome = Outcome(run, None, against, run.compile_seconds)
            yield measured_row(title, outcome, limits.answering_cost(config, prompts, replies))
