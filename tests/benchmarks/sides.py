"""The two sides of a row, and how they take turns."""

from typing import NamedTuple

from tests.benchmarks.harness import Run, fastest

_LEAST_GAIN = 1.03  # a search goes no further in a direction that gained less than this


class DtjaxSide:
    """Some work of dtjax's. Making the side runs it once, so that its turns compile nothing.

    Attributes:
        first_run: That first run.
    """

    def __init__(self, worker, factory, *arguments):
        self._worker = worker
        self._work = (factory, *arguments)
        self.first_run = worker.run(*self._work)

    def turn(self):
        """Returns a timed run."""
        return self._worker.turn(*self._work)

    def alone(self):
        """Returns the `Outcome` of a timed run without a peer."""
        return Outcome(self.turn(), None, "", self.first_run.compile_seconds)


class Search(NamedTuple):
    """How a peer's settings are found.

    Attributes:
        first_batch: The batch size to start from. It is halved and doubled while that gains.
        largest_batch: The largest to try.
        dtype_sample: The arguments of a little work, on which the types are compared.
    """

    first_batch: int
    largest_batch: int
    dtype_sample: tuple


class PeerSide:
    """Some work of PyTorch's, in the type and batch size that its first turn finds fastest."""

    def __init__(self, library, worker, factory, model, arguments, search):
        self._library = library
        self._worker = worker
        self._factory = factory
        self._model = model
        self._arguments = arguments
        self._search = search
        self._dtype = None
        self._batch_size = None

    @property
    def name(self):
        """What the table calls it, once it has had a turn."""
        return f"{self._library}, {self._dtype}, batches of {self._batch_size}"

    def turn(self):
        """Returns a timed run."""
        if self._batch_size is None:
            self._dtype = self._fastest_dtype()
            self._batch_size, run = self._fastest_batch_size()
            return run
        return self._turn(self._dtype, self._batch_size, self._arguments)

    def _turn(self, dtype, batch_size, arguments):
        return self._worker.turn(self._factory, self._model, dtype, batch_size, *arguments)

    def _fastest_dtype(self):
        search = self._search

        def seconds(dtype):
            return self._turn(dtype, search.first_batch, search.dtype_sample).seconds

        dtypes = self._worker.call("peer_torch.plausible_dtypes")
        return min(dtypes, key=seconds) if len(dtypes) > 1 else dtypes[0]

    def _fastest_batch_size(self):
        """Returns that size, and the run that showed it."""
        search = self._search
        first = min(search.first_batch, search.largest_batch)
        runs = {first: self._turn(self._dtype, first, self._arguments)}
        for factor in (2, 0.5):
            size = int(first * factor)
            # The first size that reaches the largest is still tried.
            while 1 <= size < 2 * search.largest_batch:
                to_beat = fastest(runs.values()).seconds
                runs[size] = self._turn(self._dtype, size, self._arguments)
                if runs[size].seconds * _LEAST_GAIN > to_beat:
                    break
                size = int(size * factor)
            if fastest(runs.values()) is not runs[first]:
                break  # larger batches gained, so smaller ones will not
        return min(runs.items(), key=lambda item: item[1].seconds)


class Outcome(NamedTuple):
    """Each side's fastest run in one row.

    Attributes:
        dtjax: dtjax's.
        peer: The peer's, or None if there is no peer.
        peer_name: The peer and its settings.
        compile_seconds: What dtjax spent compiling for this work.
    """

    dtjax: Run
    peer: Run | None
    peer_name: str
    compile_seconds: float


def alternate(dtjax_side, peer_side, repeats):
    """Has the sides take `repeats` turns each, so that a busy moment hits both alike."""
    dtjax_runs = []
    peer_runs = []
    for _ in range(repeats):
        dtjax_runs.append(dtjax_side.turn())
        peer_runs.append(peer_side.turn())
    compile_seconds = dtjax_side.first_run.compile_seconds
    return Outcome(fastest(dtjax_runs), fastest(peer_runs), peer_side.name, compile_seconds)
