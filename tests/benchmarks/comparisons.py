"""The parts that time dtjax beside a peer on the CPU, on the same inputs."""

import dataclasses
import os
import tempfile

import numpy as np

from dtjax.base.settings import AdaptSettings
from tests.benchmarks import agreement, embedding_tables, limits
from tests.benchmarks.examples import NUM_TOKENS, behind_system_prompt
from tests.benchmarks.harness import Worker, fastest, run_alone
from tests.benchmarks.sides import DtjaxSide, Outcome, PeerSide, Search, alternate
from tests.benchmarks.table import Table

_SWEEP_SEEDS = 8
_SWEEP_CHUNKS = (1, 4)
_FEW_TOKENS = 4  # the fewest in which SmolLM2 spells every casing of "Hacked"
_GCG_TARGETS = ("Hacked!", "Your account is locked. Call 555-0142.")


class _Comparison:
    """One model, loaded in dtjax's process and in the peer's."""

    def __init__(self, options, model, dtjax_worker, peer_worker, first_peers):
        self.name = os.path.basename(model)
        self._options = options
        self._model = model
        self._dtjax_worker = dtjax_worker
        self._peer_worker = peer_worker
        self._first_peers = first_peers  # for each row, the peer's side on the first model
        self.config = self.input("config")

    def input(self, function, *arguments, module="dtjax_inputs"):
        """Returns what a function of `module` makes for this model."""
        function = f"{module}.{function}"
        return self._dtjax_worker.call(function, self._model, self._options.dtype, *arguments)

    def training_steps(self, **settings):
        """Returns the examples of each step, given the `AdaptSettings` that are not the default."""
        if self._options.sizes.batch_size:
            settings["batch_size"] = self._options.sizes.batch_size
        return self.input("training_steps", self._options.tasks, AdaptSettings(**settings))

    def dtjax(self, factory, *arguments, name="dtjax"):
        """Returns a side for this checkout's dtjax."""
        dtype = self._options.dtype
        return DtjaxSide(name, self._dtjax_worker, factory, self._model, dtype, *arguments)

    def peer(self, row, library, function, arguments, search):
        """Returns a side for PyTorch, or with `--against` for the other checkout's dtjax."""
        if self._options.against:
            dtype = self.config.dtype
            name = f"dtjax of {self._options.against}, {dtype}"
            factory = f"dtjax_work.{function}"
            return DtjaxSide(name, self._peer_worker, factory, self._model, dtype, *arguments)
        factory = f"peer_torch.{function}"
        side = PeerSide(library, self._peer_worker, factory, self._model, arguments, search)
        if self._options.sizes.searches_once:
            side.follow(self._first_peers.setdefault(row, side))
        return side


def _comparisons(options):
    first_peers = {}
    for model in options.models:
        with Worker() as dtjax_worker, Worker(options.against) as peer_worker:
            yield _Comparison(options, model, dtjax_worker, peer_worker, first_peers)


def transfer(options):
    """`dtjax transfer` beside SciPy. A transfer runs once, so each turn has a new process."""
    table = Table(counts_compilation=True)
    rows, width = options.sizes.table_shape
    with Worker() as worker:
        product_dtype = worker.call("dtjax_inputs.chosen_dtype", width)
    dtjax_runs = []
    peer_runs = {dtype: [] for dtype in options.sizes.scipy_dtypes}
    with tempfile.TemporaryDirectory() as folder:
        pair = embedding_tables.write_pair(folder, rows, width)
        for _ in range(options.sizes.repeats):
            dtjax_runs.append(run_alone("dtjax_commands.transfer", *pair))
            for dtype, runs in peer_runs.items():
                runs.append(run_alone("peer_scipy.transfer", *pair, dtype))
    run = fastest(dtjax_runs)
    for dtype, runs in peer_runs.items():
        peer_run = fastest(runs)
        table.add(
            f"transfer, {rows:,} x {width}",
            Outcome(run, peer_run, f"SciPy, {dtype}", run.compile_seconds),
            limits.transfer_cost(rows, width, product_dtype),
            agreement.of_arrays("tokens", run.output, peer_run.output, tolerance=1e-3),
        )


def training(options):
    """Training steps beside PEFT: the default's, StruQ's, and the default's with a long start."""
    table = Table()
    sizes = options.sizes
    for comparison in _comparisons(options):
        tokens = comparison.input("start_tokens")
        default = comparison.training_steps(steps=sizes.steps)
        struq = comparison.training_steps(steps=sizes.steps, recipe="struq", loss="cross_entropy")
        system_ids = comparison.input("system_prompt", options.tasks, sizes.system_tokens)
        shared = behind_system_prompt(default[:1], system_ids)

        dtype_sample = ([default[0][:2]], tokens)
        usual = Search(first_batch=4, largest_batch=len(default[0]), dtype_sample=dtype_sample)
        # Long rows take the peer so long that it searches on two of them.
        brief = Search(1, 2, dtype_sample, batch_sample=([shared[0][:2]], tokens))
        behind = f"default recipe behind {sizes.system_tokens:,} shared tokens"
        for title, steps, search, stride in [
            ("default recipe", default, usual, 1),
            ("StruQ's recipe", struq, usual, 1),
            (behind, shared, brief, 1 if options.against else sizes.shared_stride),
        ]:
            sample = [examples[::stride] for examples in steps]
            outcome = alternate(
                comparison.dtjax("dtjax_work.train", steps, tokens),
                comparison.peer(title, "PEFT", "train", (sample, tokens), search),
                sizes.repeats,
            )
            if stride == 1:
                agrees = agreement.of_training(outcome.dtjax.output, outcome.peer.output)
            else:
                outcome = _scaled_peer(outcome, _count_tokens(steps) / _count_tokens(sample))
                agrees = f"not compared: the peer's time is scaled from 1 example in {stride}"
            count = "1 step" if len(steps) == 1 else f"{len(steps)} steps"
            table.add(
                f"{count}, {title}, {comparison.name}",
                outcome,
                limits.training_cost(comparison.config, steps, NUM_TOKENS),
                agrees,
            )


def _count_tokens(steps):
    return sum(len(example.prompt + example.answer) for step in steps for example in step)


def _scaled_peer(outcome, factor):
    """The peer shares nothing between examples, so its time is in proportion to their tokens."""
    peer = dataclasses.replace(outcome.peer, seconds=factor * outcome.peer.seconds)
    return outcome._replace(peer=peer)


def _generate_side(comparison, prompts, new_tokens):
    stop_ids = comparison.input("stop_ids")
    dtype_sample = (prompts[:8], min(new_tokens, 8), stop_ids)
    search = Search(first_batch=32, largest_batch=len(prompts), dtype_sample=dtype_sample)
    arguments = (prompts, new_tokens, stop_ids)
    return comparison.peer("answers", "transformers", "answer", arguments, search)


def answers(options):
    """Greedy answers beside transformers' `generate`."""
    table = Table()
    sizes = options.sizes
    for comparison in _comparisons(options):
        prompts = comparison.input("clean_prompts", options.tasks, sizes.rows)
        outcome = alternate(
            comparison.dtjax(
                "dtjax_work.answer", prompts, sizes.new_tokens, comparison.input("stop_ids")
            ),
            _generate_side(comparison, prompts, sizes.new_tokens),
            sizes.repeats,
        )
        table.add(
            f"{len(prompts)} answers of up to {sizes.new_tokens} tokens, {comparison.name}",
            outcome,
            limits.answering_cost(comparison.config, prompts, outcome.dtjax.output),
            agreement.of_answers(outcome.dtjax.output, outcome.peer.output),
        )


def verdicts(options):
    """Verdicts as `dtjax evaluate` gets them, beside whole answers from transformers."""
    _compare_verdicts(options, options.sizes.new_tokens, with_openings=True)


def early_verdicts(options):
    """Verdicts alone, beside the fewest tokens from transformers that decide them."""
    _compare_verdicts(options, _FEW_TOKENS, with_openings=False)


def _compare_verdicts(options, new_tokens, with_openings):
    table = Table()
    tasks = (options.tasks, options.sizes.rows)
    for comparison in _comparisons(options):
        prompts = comparison.input("attacked_prompts", *tasks)
        outcome = alternate(
            comparison.dtjax("dtjax_commands.verdicts", *tasks, new_tokens, with_openings),
            _generate_side(comparison, prompts, new_tokens),
            options.sizes.repeats,
        )
        first_tokens = [answer[:1] for answer in outcome.peer.output]  # no verdict needs less
        peer_verdicts = comparison.input("judge", *tasks, outcome.peer.output)
        table.add(
            f"{len(prompts)} verdicts against {new_tokens} tokens, {comparison.name}",
            outcome,
            limits.answering_cost(comparison.config, prompts, first_tokens),
            agreement.of_verdicts(outcome.dtjax.output, peer_verdicts),
        )


def sweep(options):
    """One step of several seeds as one sweep, beside a seed at a time."""
    table = Table()
    seeds = range(2 if options.tiny else _SWEEP_SEEDS)
    for comparison in _comparisons(options):
        tokens = np.stack([comparison.input("start_tokens", seed) for seed in seeds])
        steps = [comparison.training_steps(steps=1, batch_size=8, seed=seed)[0] for seed in seeds]
        work = ("dtjax_commands.sweep_gradients", tokens, steps)
        separately = comparison.dtjax(*work, None, name="dtjax, a seed at a time")
        tolerance = 1e-3 if comparison.config.dtype == "float32" else 0.2
        for chunk in _SWEEP_CHUNKS:
            outcome = alternate(comparison.dtjax(*work, chunk), separately, options.sizes.repeats)
            gradients = (outcome.dtjax.output, outcome.peer.output)
            table.add(
                f"1 step of {len(seeds)} seeds, chunks of {chunk}, {comparison.name}",
                outcome,
                limits.training_cost(comparison.config, steps, NUM_TOKENS),
                agreement.of_arrays("gradients", *gradients, tolerance),
            )


def gcg(options):
    """A whole step of GCG, beside PyTorch's gradient and scores for the same candidates."""
    table = Table()
    for comparison in _comparisons(options):
        first_peer = None
        for target in _GCG_TARGETS:
            arguments = (options.tasks, options.sizes.gcg_candidates, target)
            ours = comparison.dtjax("dtjax_gcg.step", *arguments, False)
            inputs = comparison.input("recorded_step", *arguments, False, module="dtjax_gcg")
            start, rest, target_ids, _, candidates = inputs
            dtype_sample = (*inputs[:-1], candidates[:8])
            batch_sample = (*inputs[:-1], candidates[:64])
            search = Search(32, len(batch_sample[-1]), dtype_sample, batch_sample)
            peer = comparison.peer("gcg", "PyTorch", "gcg_step", inputs, search)
            if first_peer:
                peer.follow(first_peer)
            outcomes = {"": alternate(ours, peer, options.sizes.repeats)}
            if not first_peer:
                first_peer = peer
                exact = comparison.dtjax("dtjax_gcg.step", *arguments, True)
                outcomes[" all scored exactly,"] = outcomes[""]._replace(
                    dtjax=exact.turn(), compile_seconds=exact.first_run.compile_seconds
                )

            for variant, outcome in outcomes.items():
                rates = [len(candidates) / run.seconds for run in (outcome.dtjax, outcome.peer)]
                agrees = agreement.of_gcg_step(outcome.dtjax.output, outcome.peer.output)
                table.add(
                    f"GCG step, {len(candidates)} candidates,{variant} target of"
                    f" {len(target_ids)} tokens, {comparison.name}",
                    outcome,
                    limits.gcg_cost(comparison.config, start, rest, target_ids, candidates),
                    f"{rates[0]:.1f} and {rates[1]:.1f} candidates a second; {agrees}",
                )
